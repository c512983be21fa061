// The ranks that tests/rig/nccl.py starts: `PROGRAM ranks LIBRARY MODE...`. Each is a process of its own. The modes
// are:
//   unchecked  the sums are not compared, as the simulator does not run NCCL's kernels
//   apart      the ranks tell NCCL that they are on different machines
//   narrow     each rank sees only its own of the two GPUs in CUDA_VISIBLE_DEVICES
//   refused    connecting must fail
//   lost       the second rank ends without a word, and the first must get an error

#include <dlfcn.h>

#include "support/gpu.h"

struct UniqueId {
  char bytes[128];
};

constexpr int INT32 = 2, SUM = 0;

static bool has_mode(const char *mode) { return strstr(check::argument(1), mode); }

template <class... A> int nccl(const char *name, A... arguments) {
  static void *library = dlopen(check::argument(0), RTLD_NOW);
  MUST(library ? 0 : -1);
  return ((int (*)(A...))dlsym(library, name))(arguments...);
}

// The reduction has no partner. NCCL must report that, and its kernel must end when it is aborted.
static void outlive_other_rank(void *ranks, cudaStream_t stream) {
  constexpr size_t COUNT = 3000000;
  int *values = on_device(COUNT), error = 0;
  OK(nccl("ncclAllReduce", values, values, COUNT, INT32, SUM, ranks, stream));
  TRUE(eventually([&] { return nccl("ncclCommGetAsyncError", ranks, &error) == 0 && error != 0; }));
  OK(nccl("ncclCommAbort", ranks));
  OK(cudaStreamSynchronize(stream));
}

static void be_rank(int rank, UniqueId id, Peer &other) {
  setlinebuf(stdout);
  MUST(cudaSetDevice(rank % GET(int, cudaGetDeviceCount(&out))));
  cudaStream_t stream = new_stream();
  void *ranks = nullptr;
  int status = nccl("ncclCommInitRank", &ranks, 2, id, rank);
  // Small and large messages take different protocols, and the largest goes round its buffers several times.
  for (int count : {8, 100000, 3000000}) {
    if (status) break;
    int *values = on_device(count);
    OK(cudaMemcpy(values, std::vector<int>(count, count + rank).data(), count * 4, cudaMemcpyHostToDevice));
    if ((status = nccl("ncclAllReduce", values, values, (size_t)count, INT32, SUM, ranks, stream))) break;
    OK(cudaStreamSynchronize(stream));
    if (!has_mode("unchecked")) HOLDS(values, count, 2 * count + 1);
  }
  EQ(status != 0, has_mode("refused"));
  other.signal();
  other.await();
  if (has_mode("lost")) return rank == 1 ? _exit(0) : outlive_other_rank(ranks, stream);
  // Where the kernels have not run, NCCL's threads still wait for them. They crash if they outlive its CUDA runtime.
  if (ranks) OK(nccl(status || has_mode("unchecked") ? "ncclCommAbort" : "ncclCommDestroy", ranks));
}

static void narrow(int rank) {
  if (!has_mode("narrow")) return;
  std::string both = getenv("CUDA_VISIBLE_DEVICES");
  setenv("CUDA_VISIBLE_DEVICES", both.substr(2 * rank, 1).c_str(), 1);
}

HELPER(ranks) {
  if (has_mode("apart")) setenv("NCCL_HOSTID", "first", 1);
  Peer second({"second_rank", check::argument(0), check::argument(1)});
  narrow(0);
  UniqueId id = GET(UniqueId, nccl("ncclGetUniqueId", &out));
  second.send(id);
  be_rank(0, id, second);
}

HELPER(second_rank) {
  if (has_mode("apart")) setenv("NCCL_HOSTID", "second", 1);
  narrow(1);
  Peer first = Peer::parent();
  be_rank(1, first.receive<UniqueId>(), first);
}
