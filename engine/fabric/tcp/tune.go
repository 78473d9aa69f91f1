package tcp

import (
	"net"

	"golang.org/x/sys/unix"
)

// tune turns pacing off where there is no network to protect. With BBR as the
// system's default, its timers cost a loopback transfer a fifth of its speed.
// Reno is the one algorithm that every user may choose.
func tune(socket *net.TCPConn) {
	if !addrPort(socket.RemoteAddr()).Addr().IsLoopback() {
		return
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") // only a hint
		})
	}
}
