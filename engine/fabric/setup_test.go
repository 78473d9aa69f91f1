package fabric_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"podlink/engine/fabric"
	"podlink/engine/fabric/auto"
	"podlink/engine/fabric/tcp"
	"podlink/engine/memory"
	"podlink/tests/testkit"
	"podlink/tests/testkit/conntest"
)

func TestMain(m *testing.M) { testkit.Main(m) }

func newConfig() tcp.Config {
	var config tcp.Config
	config.Identity = fabric.Identity{Life: rand.Uint64(), ClusterID: rand.Uint64()}
	config.Silence, config.Log = time.Minute, slog.New(slog.DiscardHandler)
	return config
}

// onEveryFabric gives a test a way to make nodes of each kind in turn.
func onEveryFabric(t *testing.T, test func(t *testing.T, newFabric func() fabric.Fabric)) {
	authority := newAuthority(t)
	tcpWith := func(change func(*tcp.Config)) func() fabric.Fabric {
		return func() fabric.Fabric {
			config := newConfig()
			change(&config)
			return tcp.New(config)
		}
	}
	for name, newFabric := range map[string]func() fabric.Fabric{
		"inproc":    func() fabric.Fabric { return auto.New(newConfig()) },
		"shm":       func() fabric.Fabric { return auto.NewShmOnly(newConfig()) },
		"tcp":       tcpWith(func(*tcp.Config) {}),
		"checksums": tcpWith(func(c *tcp.Config) { c.Checksums = true }),
		"tls":       tcpWith(func(c *tcp.Config) { c.TLS = authority.issue(t, authority) }),
	} {
		t.Run(name, func(t *testing.T) { test(t, newFabric) })
	}
}

func listen(t *testing.T, f fabric.Fabric) fabric.Listener {
	listener, err := f.Listen("127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// connect dials address, which leads to listener.
func connect(t *testing.T, dialer fabric.Fabric, listener fabric.Listener, address string) (near, far fabric.Conn) {
	near, err := dialer.Dial(t.Context(), fabric.Route{Remote: address, LinkToken: 77})
	require.NoError(t, err)
	far, err = listener.Accept()
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = near.ForceClose()
		_ = far.ForceClose()
	})
	return near, far
}

func pair(t *testing.T, newFabric func() fabric.Fabric) (near, far fabric.Conn) {
	listener := listen(t, newFabric())
	return connect(t, newFabric(), listener, listener.Address())
}

// serve leaves the closing of conn to the test, unlike conntest.Serve.
func serve(conn fabric.Conn, receive func(fabric.Incoming) error) <-chan error {
	return testkit.Start(func() error { return conn.Serve(receive) })
}

type received struct {
	header, scatter []byte
	buffers         []memory.Buffer
	err             error
}

func collect(into chan<- received) func(fabric.Incoming) error {
	return func(in fabric.Incoming) error {
		got := received{header: append([]byte{}, in.Header()...), scatter: make([]byte, in.ScatterLen())}
		got.buffers, got.err = in.Read(conntest.Whole(got.scatter))
		into <- got
		return nil
	}
}

type authority struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

func newCertificate(t *testing.T, signer *authority) *authority {
	key, err := ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IsCA: signer == nil, BasicConstraintsValid: true}
	if template.Subject.CommonName = "node"; signer == nil {
		template.Subject.CommonName, signer = "authority", &authority{template, key}
	}
	der, err := x509.CreateCertificate(cryptorand.Reader, template, signer.certificate, &key.PublicKey, signer.key)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return &authority{certificate, key}
}

func newAuthority(t *testing.T) *authority { return newCertificate(t, nil) }

// issue loads, through files, a new certificate from a for a node that trusts trusted.
func (a *authority) issue(t *testing.T, trusted *authority) *tls.Config {
	node := newCertificate(t, a)
	key, err := x509.MarshalECPrivateKey(node.key)
	require.NoError(t, err)
	write := func(kind string, der []byte) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	config, err := tcp.LoadTLS(write("CERTIFICATE", node.certificate.Raw), write("EC PRIVATE KEY", key), write("CERTIFICATE", trusted.certificate.Raw))
	require.NoError(t, err)
	return config
}
