package datadist

import (
	"errors"

	"podlink/engine/link"
	"podlink/engine/status"
)

// codedError carries LLM-DataDist's code beside the canonical one.
type codedError struct {
	error
	code link.Code
}

func (e codedError) Unwrap() error { return e.error }

// CodeOf returns the code that LLM-DataDist answers with for an error from this package.
func CodeOf(err error) link.Code {
	if coded, ok := errors.AsType[codedError](err); ok {
		return coded.code
	}
	return link.CodeOf(err)
}

func recode(code link.Code, err error) error { return codedError{err, code} }

func fail(code link.Code, format string, args ...any) error {
	return recode(code, status.Errorf(canonical(code), format, args...))
}

func invalid(format string, args ...any) error { return fail(link.InvalidParameter, format, args...) }

func canonical(code link.Code) status.Code {
	switch code {
	case link.TimedOut:
		return status.DeadlineExceeded
	case link.CacheNotFound:
		return status.NotFound
	case link.InvalidParameter:
		return status.InvalidArgument
	case link.OutOfDeviceMemory:
		return status.ResourceExhausted
	case link.CacheKeyInUse, link.CacheIDInUse:
		return status.AlreadyExists
	case link.NotLinked, link.LinksExist, link.Busy:
		return status.FailedPrecondition
	default:
		return status.Unavailable
	}
}
