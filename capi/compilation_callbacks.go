package main

/*
#include "bridge.h"
#include "podlink/compilation_cache.h"

typedef struct {
  const void *data;
  size_t size;
  PodlinkCode code;
} Fingerprint;

static inline Fingerprint callFingerprint(PodlinkFingerprintCallback callback, uintptr_t user_data, PodlinkError *error) {
  Fingerprint result = {0};
  CALL_HOST(result.code = callback((void *)user_data, &result.data, &result.size, error));
  return result;
}

static inline PodlinkCode callCompile(PodlinkCompileCallback callback, uintptr_t user_data, PodlinkCompilation compilation, PodlinkError *error) {
  PodlinkCode code;
  CALL_HOST(code = callback((void *)user_data, compilation, error));
  return code;
}
*/
import "C"

import "podlink/engine/pod"

func importCompilationKey(in *C.PodlinkCompilationKey) pod.Key {
	sizedInput(&in, "key")
	key := pod.Key{
		Prefix:             keyBytes(in.prefix, in.prefix_bytes, "the key's prefix", pod.MaxKeyBytes),
		HasGuaranteedConst: bool(in.has_guaranteed_const),
		SessionHandle:      keyBytes(in.session_handle, in.session_handle_bytes, "the key's session handle", pod.MaxKeyBytes),
		DebugString:        C.GoString(in.debug_string),
	}
	if callback, userData := in.guaranteed_const_fingerprint, hostContext(&in.user_data); callback != nil {
		key.Fingerprint = func() (fingerprint string, err error) {
			var result C.Fingerprint
			err = callHost(func(e *C.PodlinkError) C.PodlinkCode {
				result = C.callFingerprint(callback, userData, e)
				return result.code
			})
			if err == nil {
				fingerprint = keyBytes(result.data, result.size, "the key's fingerprint", pod.MaxKeyBytes)
			}
			return fingerprint, err
		}
	}
	return key
}

func callCompile(callback C.PodlinkCompileCallback, userData C.uintptr_t, compilation C.PodlinkCompilation) error {
	return callHost(func(e *C.PodlinkError) C.PodlinkCode { return C.callCompile(callback, userData, compilation, e) })
}
