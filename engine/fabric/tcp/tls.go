package tcp

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"podlink/engine/fabric"
	"podlink/engine/fabric/stream"
	"podlink/engine/memory"
	"podlink/engine/status"
)

// LoadTLS reads PEM files for mutual TLS 1.3. A peer is trusted if its
// certificate comes from the authority. Names are not compared, because the
// nodes of a job rarely know their addresses in advance.
func LoadTLS(certFile, keyFile, authorityFile string) (*tls.Config, error) {
	if certFile == "" || keyFile == "" || authorityFile == "" {
		return nil, status.Errorf(status.InvalidArgument, "TLS needs a certificate, its key and a certificate authority")
	}
	certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return nil, status.Errorf(status.InvalidArgument, "load the TLS certificate %q and key %q: %w", certFile, keyFile, err)
	}
	pem, err := os.ReadFile(authorityFile)
	if err != nil {
		return nil, status.Errorf(status.InvalidArgument, "load the TLS certificate authority: %w", err)
	}
	authority := x509.NewCertPool()
	if !authority.AppendCertsFromPEM(pem) {
		return nil, status.Errorf(status.InvalidArgument, "load the TLS certificate authority: %q holds no PEM certificate", authorityFile)
	}
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{certificate},
		ClientAuth:                  tls.RequireAnyClientCert,
		InsecureSkipVerify:          true, // VerifyConnection checks the chain, in both roles
		VerifyConnection:            func(state tls.ConnectionState) error { return verifyChain(state.PeerCertificates, authority) },
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	}, nil
}

func verifyChain(chain []*x509.Certificate, authority *x509.CertPool) error {
	if len(chain) == 0 {
		return errors.New("the peer has no certificate")
	}
	intermediates := x509.NewCertPool()
	for _, certificate := range chain[1:] {
		intermediates.AddCert(certificate)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{
		Roots: authority, Intermediates: intermediates, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	})
	return err
}

func dialTLS(ctx context.Context, plain *stream.SocketPipe, config *tls.Config) (stream.Pipe, error) {
	ctx, cancel := context.WithTimeout(ctx, stream.HandshakeTimeout)
	defer cancel()
	conn := tls.Client(socketOf(plain), config)
	err := conn.HandshakeContext(ctx)
	if err == nil {
		return &tlsPipe{plain: plain, conn: conn}, nil
	}
	_ = plain.Close()
	if errors.As(err, new(tls.RecordHeaderError)) {
		return nil, status.Errorf(status.Unauthenticated, "this node uses TLS, but the other end does not")
	}
	return nil, explainTLS(err)
}

func acceptTLS(ctx context.Context, plain *stream.SocketPipe, config *tls.Config) (stream.Pipe, error) {
	conn := tls.Server(socketOf(plain), config)
	err := conn.HandshakeContext(ctx)
	if err == nil {
		return &tlsPipe{plain: plain, conn: conn}, nil
	}
	if errors.As(err, new(tls.RecordHeaderError)) {
		err = status.Errorf(status.Unauthenticated, "the listening node needs TLS, but the dialing node does not use it")
		stream.Refuse(plain, err)
		return nil, err
	}
	_ = plain.Close()
	return nil, explainTLS(err)
}

// explainTLS tells a broken connection, which is worth another try, from a refusal.
func explainTLS(err error) error {
	for _, passing := range []error{io.EOF, io.ErrUnexpectedEOF, net.ErrClosed, context.DeadlineExceeded, context.Canceled} {
		if errors.Is(err, passing) {
			return status.Errorf(status.Unavailable, "TLS broke off: %w", err)
		}
	}
	if errors.As(err, new(syscall.Errno)) {
		return status.Errorf(status.Unavailable, "TLS broke off: %w", err)
	}
	return status.Errorf(status.Unauthenticated, "TLS failed: %w", err)
}

// stagingBytes is the payload of a TLS record.
const stagingBytes = 16 << 10

// tlsPipe stages bytes, because a TLS call waits for the peer and so cannot be
// made from inside a gate.
type tlsPipe struct {
	plain   *stream.SocketPipe
	conn    *tls.Conn
	in, out [stagingBytes]byte
	unread  []byte
}

func (p *tlsPipe) Read(pieces [][]byte, gate *memory.Gate) (int, error) {
	if len(p.unread) == 0 {
		n, err := p.conn.Read(p.in[:])
		if n == 0 {
			return 0, explainTLS(err)
		}
		p.unread = p.in[:n]
	}
	if !gate.Enter() {
		return 0, fabric.ErrFenced
	}
	defer gate.Leave()
	to := fabric.NewCursor(pieces)
	n := to.Fill(p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

func (p *tlsPipe) Write(pieces [][]byte, gate *memory.Gate, wait bool) (int, error) {
	if !wait {
		return 0, nil
	}
	if !gate.Enter() {
		return 0, fabric.ErrFenced
	}
	from := fabric.NewCursor(pieces)
	n := from.Drain(p.out[:])
	gate.Leave()
	return p.conn.Write(p.out[:n])
}

func (p *tlsPipe) LimitUnsent(bytes int) { p.plain.LimitUnsent(bytes) }

// Close skips TLS's own farewell, which can block. The protocol has its own.
func (p *tlsPipe) Close() error { return p.plain.Close() }
