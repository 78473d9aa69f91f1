package hccl

import (
	"fmt"
	"math"
	"net/netip"
	"structs"
)

const (
	// MaxMessageBytes is the most that one bare message carries.
	MaxMessageBytes = math.MaxInt32
	// MaxPieces is the most pieces that a message is received into without a copy.
	MaxPieces = 64

	// typeInt8 makes every count a number of bytes.
	typeInt8 = 0
)

// function is one of the vendor's entry points.
type function int

const (
	fnOpen function = iota
	fnClose
	fnForceClose
	fnBind
	fnConnect
	fnListen
	fnAccept
	fnIsend
	fnImprobe
	fnGetCount
	fnImrecv
	fnImrecvScatter
	fnTestSome
	fnRegister
	fnUnregister
	functionCount
)

var symbols = [functionCount]string{
	"HcclRawOpen", "HcclRawClose", "HcclRawForceClose", "HcclRawBind", "HcclRawConnect", "HcclRawListen",
	"HcclRawAccept", "HcclRawIsend", "HcclRawImprobe", "HcclRawGetCount", "HcclRawImrecv", "HcclRawImrecvScatter",
	"HcclRawTestSome", "HcclRegisterGlobalMemory", "HcclUnregisterGlobalMemory",
}

// result is an HcclResult.
type result int32

const (
	success      result = 0
	badParameter result = 1
	internal     result = 4
	unavailable  result = 7
	tcpConnect   result = 11
	roceConnect  result = 12
	again        result = 20
	inStatus     result = 1041
)

var resultNames = [...]string{
	1: "PARA", "PTR", "MEMORY", "INTERNAL", "NOT_SUPPORT", "NOT_FOUND", "UNAVAIL", "SYSCALL", "TIMEOUT",
	"OPEN_FILE_FAILURE", "TCP_CONNECT", "ROCE_CONNECT", "TCP_TRANSFER", "ROCE_TRANSFER", "RUNTIME", "DRV",
	"PROFILING", "CCE", "NETWORK", "AGAIN", "REMOTE", "SUSPENDING", "OPRETRY_FAIL", "OOM",
}

func (r result) Error() string {
	if r == inStatus {
		return "HCCL_E_IN_STATUS"
	}
	if r > 0 && int(r) < len(resultNames) {
		return "HCCL_E_" + resultNames[r]
	}
	return fmt.Sprintf("HCCL result %d", int32(r))
}

// rawAddress is an HcclAddr.
type rawAddress struct {
	_    structs.HostLayout
	kind int32 // 0 is RoCE
	ip   [4]byte
	port uint16 // in host order
	_    [22]byte
}

func toRawAddress(address netip.AddrPort) rawAddress {
	return rawAddress{ip: address.Addr().As4(), port: address.Port()}
}

func (a *rawAddress) addrPort() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4(a.ip), a.port)
}

// rawStatus is an HcclStatus.
type rawStatus struct {
	_       structs.HostLayout
	_       [2]int32
	failure result
	_       [2]int32
}
