package cuda

// function is an entry point of the driver.
type function int

const (
	cuInit function = iota
	cuDriverGetVersion
	cuGetErrorName
	cuDeviceGetCount
	cuDeviceGet
	cuDeviceGetName
	cuDevicePrimaryCtxRetain
	cuCtxPushCurrent
	cuCtxPopCurrent
	cuCtxGetStreamPriorityRange
	cuThreadExchangeStreamCaptureMode
	cuPointerGetAttribute
	cuMemGetAddressRange
	cuMemAlloc
	cuMemFree
	cuMemHostAlloc
	cuMemFreeHost
	cuStreamCreateWithPriority
	cuStreamQuery
	cuStreamIsCapturing
	cuStreamSynchronize
	cuEventCreate
	cuEventRecord
	cuEventQuery
	cuEventSynchronize
	cuEventDestroy
	cuMemcpyAsync
	cuModuleLoadData
	cuModuleGetFunction
	cuLaunchKernel
	cuIpcGetMemHandle
	cuIpcOpenMemHandle
	cuIpcCloseMemHandle
	functionCount
)

// symbols has the exact names. Where one ends in _v2, the plain name is an older interface.
var symbols = [functionCount]string{
	cuInit:                            "cuInit",
	cuDriverGetVersion:                "cuDriverGetVersion",
	cuGetErrorName:                    "cuGetErrorName",
	cuDeviceGetCount:                  "cuDeviceGetCount",
	cuDeviceGet:                       "cuDeviceGet",
	cuDeviceGetName:                   "cuDeviceGetName",
	cuDevicePrimaryCtxRetain:          "cuDevicePrimaryCtxRetain",
	cuCtxPushCurrent:                  "cuCtxPushCurrent_v2",
	cuCtxPopCurrent:                   "cuCtxPopCurrent_v2",
	cuCtxGetStreamPriorityRange:       "cuCtxGetStreamPriorityRange",
	cuThreadExchangeStreamCaptureMode: "cuThreadExchangeStreamCaptureMode",
	cuPointerGetAttribute:             "cuPointerGetAttribute",
	cuMemGetAddressRange:              "cuMemGetAddressRange_v2",
	cuMemAlloc:                        "cuMemAlloc_v2",
	cuMemFree:                         "cuMemFree_v2",
	cuMemHostAlloc:                    "cuMemHostAlloc",
	cuMemFreeHost:                     "cuMemFreeHost",
	cuStreamCreateWithPriority:        "cuStreamCreateWithPriority",
	cuStreamQuery:                     "cuStreamQuery",
	cuStreamIsCapturing:               "cuStreamIsCapturing",
	cuStreamSynchronize:               "cuStreamSynchronize",
	cuEventCreate:                     "cuEventCreate",
	cuEventRecord:                     "cuEventRecord",
	cuEventQuery:                      "cuEventQuery",
	cuEventSynchronize:                "cuEventSynchronize",
	cuEventDestroy:                    "cuEventDestroy_v2",
	cuMemcpyAsync:                     "cuMemcpyAsync",
	cuModuleLoadData:                  "cuModuleLoadData",
	cuModuleGetFunction:               "cuModuleGetFunction",
	cuLaunchKernel:                    "cuLaunchKernel",
	cuIpcGetMemHandle:                 "cuIpcGetMemHandle",
	cuIpcOpenMemHandle:                "cuIpcOpenMemHandle_v2",
	cuIpcCloseMemHandle:               "cuIpcCloseMemHandle",
}

// A test compares each constant with the one of cuda.h that its comment names.
const (
	success            = 0   // CUDA_SUCCESS
	errorInvalidValue  = 1   // CUDA_ERROR_INVALID_VALUE
	errorOutOfMemory   = 2   // CUDA_ERROR_OUT_OF_MEMORY
	errorInvalidHandle = 400 // CUDA_ERROR_INVALID_HANDLE
	errorNotReady      = 600 // CUDA_ERROR_NOT_READY

	pointerContext       = 1  // CU_POINTER_ATTRIBUTE_CONTEXT
	pointerMemoryType    = 2  // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
	pointerDeviceOrdinal = 9  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
	pointerIPCCapable    = 10 // CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
	memoryTypeDevice     = 2  // CU_MEMORYTYPE_DEVICE

	hostAllocDeviceMap = 2 // CU_MEMHOSTALLOC_DEVICEMAP
	streamNonBlocking  = 1 // CU_STREAM_NON_BLOCKING
	captureModeRelaxed = 2 // CU_STREAM_CAPTURE_MODE_RELAXED
	captureStatusNone  = 0 // CU_STREAM_CAPTURE_STATUS_NONE
	eventBlockingSync  = 1 // CU_EVENT_BLOCKING_SYNC
	eventDisableTiming = 2 // CU_EVENT_DISABLE_TIMING

	ipcHandleBytes          = 64 // CU_IPC_HANDLE_SIZE
	ipcLazyEnablePeerAccess = 1  // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
)

// ipcHandle is CUipcMemHandle.
type ipcHandle struct{ bytes [ipcHandleBytes]byte }
