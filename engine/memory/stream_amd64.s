#include "textflag.h"

// func streamLines(to, from, ahead *byte, n int)
TEXT ·streamLines(SB), NOSPLIT, $0-32
	MOVQ to+0(FP), DI
	MOVQ from+8(FP), SI
	MOVQ ahead+16(FP), DX
	MOVQ n+24(FP), CX
	XORQ AX, AX

line:
	PREFETCHT0 (DX)(AX*1)
	VMOVDQU    (SI)(AX*1), Y0
	VMOVDQU    32(SI)(AX*1), Y1
	VMOVNTDQ   Y0, (DI)(AX*1)
	VMOVNTDQ   Y1, 32(DI)(AX*1)
	ADDQ       $64, AX
	CMPQ       AX, CX
	JB         line
	VZEROUPPER
	RET

// func finishStreaming()
TEXT ·finishStreaming(SB), NOSPLIT, $0-0
	SFENCE
	RET
