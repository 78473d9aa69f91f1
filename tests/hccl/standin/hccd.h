/* The part of the vendor's libhccd.so that podlink calls, declared by us. */
#ifndef STANDIN_HCCD_H
#define STANDIN_HCCD_H

#include <stdint.h>

#define HCCD_API __attribute__((visibility("default")))

typedef enum {
  HCCL_SUCCESS = 0,
  HCCL_E_PARA = 1,
  HCCL_E_PTR = 2,
  HCCL_E_MEMORY = 3,
  HCCL_E_INTERNAL = 4,
  HCCL_E_NOT_FOUND = 6,
  HCCL_E_UNAVAIL = 7,
  HCCL_E_SYSCALL = 8,
  HCCL_E_TCP_CONNECT = 11,
  HCCL_E_ROCE_TRANSFER = 14,
  HCCL_E_AGAIN = 20
} HcclResult;

typedef enum { HCCL_DATA_TYPE_INT8 = 0 } HcclDataType;

enum { HCCL_MAX_PIECES = 64 };

typedef void *HcclConn;
typedef void *HcclMessage;
typedef void *HcclRequest;

typedef struct {
  int32_t type;
  uint32_t ipv4; /* network order */
  uint16_t port; /* host order */
  uint8_t unused[22];
} HcclAddr;

typedef struct {
  int32_t src_rank, tag, error, cancelled, count;
} HcclStatus;

_Static_assert(sizeof(HcclAddr) == 32 && sizeof(HcclStatus) == 20, "the vendor's layout");

HCCD_API HcclResult HcclRawOpen(HcclConn *conn);
HCCD_API HcclResult HcclRawClose(HcclConn conn);
HCCD_API HcclResult HcclRawForceClose(HcclConn conn);
HCCD_API HcclResult HcclRawBind(HcclConn conn, HcclAddr *local);
HCCD_API HcclResult HcclRawConnect(HcclConn conn, HcclAddr *remote);
HCCD_API HcclResult HcclRawListen(HcclConn conn, int backlog);
HCCD_API HcclResult HcclRawAccept(HcclConn listener, HcclAddr *peer, HcclConn *conn);
HCCD_API HcclResult HcclRawIsend(const void *data, int count, HcclDataType type, HcclConn conn,
                                 HcclRequest *request);
HCCD_API HcclResult HcclRawImprobe(HcclConn conn, int *found, HcclMessage *message,
                                   HcclStatus *status);
HCCD_API HcclResult HcclRawGetCount(const HcclStatus *status, HcclDataType type, int *count);
HCCD_API HcclResult HcclRawImrecv(void *data, int count, HcclDataType type, HcclMessage *message,
                                  HcclRequest *request);
HCCD_API HcclResult HcclRawImrecvScatter(void **pieces, int *counts, int n, HcclDataType type,
                                         HcclMessage *message, HcclRequest *request);
HCCD_API HcclResult HcclRawTestSome(int n, HcclRequest *requests, int *finished, int *indices,
                                    HcclStatus *statuses);
HCCD_API HcclResult HcclRegisterGlobalMemory(void *start, uint64_t bytes);
HCCD_API HcclResult HcclUnregisterGlobalMemory(void *start);

#endif
