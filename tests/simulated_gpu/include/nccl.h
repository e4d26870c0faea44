#pragma once

// The part of NCCL that muond calls. nccl.cpp has the definitions.

#include <cuda_runtime_api.h>

enum ncclResult_t { ncclSuccess, ncclRemoteError, ncclInProgress };
enum ncclDataType_t { ncclUint8, ncclInt64 };
enum ncclRedOp_t { ncclSum };

using ncclComm_t = struct ncclComm*;

struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t {
  int blocking;
};
#define NCCL_CONFIG_INITIALIZER {1}

inline ncclResult_t ncclGetVersion(int* version) {
  *version = 0;
  return ncclSuccess;
}
inline const char* ncclGetErrorString(ncclResult_t) { return "remote process exited"; }
inline const char* ncclGetLastError(ncclComm_t) { return "a simulated link has closed"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);

ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream);
