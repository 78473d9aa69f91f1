/* The one include of a file that defines public functions over Go exports. */
#ifndef PODLINK_CAPI_WRAPPER_H
#define PODLINK_CAPI_WRAPPER_H

#include "_cgo_export.h"
#include "bridge.h"

/* A Go export cannot declare a pointer const. All else about its arguments is still checked. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wincompatible-pointer-types-discards-qualifiers"
#else
#pragma GCC diagnostic ignored "-Wdiscarded-qualifiers"
#endif

#endif
