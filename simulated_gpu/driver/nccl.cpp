// NCCL's calls, as files that the ranks leave each other in $SIMULATED_GPU_MAIL.
// Unlike NCCL's they block the host. As there, ranks whose sizes differ wait until they are aborted.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "device.h"
#include "stubs.h"

// The numbers are those of nccl.h.
enum Result { SUCCESS = 0, SYSTEM_ERROR = 2, REMOTE_ERROR = 6 };
enum Operation { SUM, PRODUCT, MAX, MIN, AVERAGE, FIRST_PREMULTIPLIED };
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
static const size_t BYTES_OF[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
static const int PATIENCE_SECONDS = 300;

struct Id {
  char text[128];
};

// How often `abort_communicators` has been called.
static std::atomic<int> aborts{0};

struct Communicator {
  std::string id;
  int rank, size, splits = 0;
  std::map<int, long> sent, received;  // how many messages, by the other rank
  int born = aborts;
};

static thread_local int group_depth;
static thread_local std::vector<std::function<int()>> receives_of_group;
static std::vector<double> premultipliers;

static std::string path_of(Communicator* comm, int from, int to, long number) {
  return std::string(getenv("SIMULATED_GPU_MAIL")) + "/" + comm->id + "-" + std::to_string(from) + "-" +
         std::to_string(to) + "-" + std::to_string(number);
}

static int post(Communicator* comm, int to, const void* data, size_t size) {
  std::string path = path_of(comm, comm->rank, to, comm->sent[to]++), draft = path + "~";
  FILE* file = fopen(draft.c_str(), "w");
  if (!file) return SYSTEM_ERROR;
  bool written = fwrite(data, 1, size, file) == size;
  return fclose(file) == 0 && written && rename(draft.c_str(), path.c_str()) == 0 ? SUCCESS : SYSTEM_ERROR;
}

static int fetch(Communicator* comm, int from, void* data, size_t size) {
  std::string path = path_of(comm, from, comm->rank, comm->received[from]++);
  for (time_t start = time(nullptr); comm->born == aborts; usleep(300)) {
    if (FILE* file = fopen(path.c_str(), "r")) {
      bool fits = fread(data, 1, size, file) == size && fgetc(file) == EOF;
      fclose(file);
      unlink(path.c_str());
      if (fits) break;
    }
    if (time(nullptr) - start > PATIENCE_SECONDS) return REMOTE_ERROR;
  }
  return SUCCESS;
}

// Each rank gets `size` bytes from every rank. With a `stride` of 0 it sends all of them the same.
static int exchange(Communicator* comm, const void* in, size_t stride, void* out, size_t size) {
  if (without_values || size > largest_copy()) return SUCCESS;
  for (int to = 0; to < comm->size; to++)
    if (to != comm->rank)
      if (int error = post(comm, to, (char*)in + to * stride, size)) return error;
  memmove((char*)out + comm->rank * size, (char*)in + comm->rank * stride, size);
  for (int from = 0; from < comm->size; from++)
    if (from != comm->rank)
      if (int error = fetch(comm, from, (char*)out + from * size, size)) return error;
  return SUCCESS;
}

template <class T, class Wide = T>
static void combine(const void* gathered, void* out, size_t count, int ranks, int operation) {
  const T* parts = (const T*)gathered;
  for (size_t i = 0; i < count; i++) {
    Wide total = parts[i];
    for (int rank = 1; rank < ranks; rank++) {
      Wide value = parts[rank * count + i];
      if (operation == PRODUCT) total *= value;
      else if (operation == MAX) total = std::max(total, value);
      else if (operation == MIN) total = std::min(total, value);
      else total += value;
    }
    if (operation == AVERAGE) total /= ranks;
    if (operation >= FIRST_PREMULTIPLIED) total *= premultipliers[operation - FIRST_PREMULTIPLIED];
    ((T*)out)[i] = T(total);
  }
}

static int reduce(Communicator* comm, const void* in, bool scatter, void* out, size_t count, int type, int operation) {
  static constexpr decltype(&combine<float>) COMBINE_OF[] = {
      combine<int8_t, int>, combine<uint8_t, int>,  combine<int32_t>, combine<uint32_t>, combine<int64_t>,
      combine<uint64_t>,    combine<__half, float>, combine<float>,   combine<double>,   combine<__nv_bfloat16, float>,
  };
  size_t size = count * BYTES_OF[type];
  if (without_values || size > largest_copy()) return SUCCESS;
  std::vector<char> gathered(size * comm->size);
  if (int error = exchange(comm, in, scatter ? size : 0, gathered.data(), size)) return error;
  COMBINE_OF[type](gathered.data(), out, count, comm->size, operation);
  return SUCCESS;
}

IGNORE(ncclCommAbort)
IGNORE(ncclCommDeregister)
IGNORE(ncclCommDestroy)
IGNORE(ncclCommRegister)
IGNORE(ncclCommFinalize)
IGNORE(ncclRedOpDestroy)

extern "C" {

// Communicators.

int ncclGetUniqueId(Id* id) {
  std::random_device random;
  *id = {};
  sprintf(id->text, "%x%x", random(), random());
  return SUCCESS;
}

int ncclCommInitRank(Communicator** comm, int size, Id id, int rank) {
  *comm = new Communicator{id.text, rank, size};
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator** comm, int size, Id id, int rank, void*) {
  return ncclCommInitRank(comm, size, id, rank);
}

int ncclCommSplit(Communicator* comm, int color, int key, Communicator** part, void*) {
  struct Wish { int color, key; } mine{color, key};
  std::vector<Wish> wishes(comm->size);
  if (int error = exchange(comm, &mine, 0, wishes.data(), sizeof mine)) return error;
  std::string id = comm->id + "." + std::to_string(comm->splits++) + "." + std::to_string(color);
  int rank = 0, size = 0;
  for (Wish wish : wishes) {
    size += wish.color == color;
    rank += wish.color == color && wish.key < key;
  }
  *part = color < 0 ? nullptr : new Communicator{id, rank, size};
  return SUCCESS;
}

// Python calls this before it asks torch to abort, because torch holds a lock for as long as a call here blocks.
void abort_communicators() { aborts++; }

int ncclCommGetAsyncError(Communicator*, int* error) { return *error = SUCCESS; }

int ncclCommCount(Communicator* comm, int* size) {
  *size = comm->size;
  return SUCCESS;
}

int ncclCommUserRank(Communicator* comm, int* rank) {
  *rank = comm->rank;
  return SUCCESS;
}

// Sends and receives. Within a group all sends come first, so that two ranks can swap.

int ncclGroupStart() {
  group_depth++;
  return SUCCESS;
}

int ncclGroupEnd() {
  if (--group_depth == 0)
    for (auto& receive : std::exchange(receives_of_group, {}))
      if (int error = receive()) return error;
  return SUCCESS;
}

int ncclSend(void* in, size_t count, int type, int to, Communicator* comm) {
  return without_values ? SUCCESS : post(comm, to, in, count * BYTES_OF[type]);
}

int ncclRecv(void* out, size_t count, int type, int from, Communicator* comm) {
  if (without_values) return SUCCESS;
  ncclGroupStart();
  receives_of_group.push_back([=] { return fetch(comm, from, out, count * BYTES_OF[type]); });
  return ncclGroupEnd();
}

// Collectives.

int ncclRedOpCreatePreMulSum(int* operation, void* factor, int type) {
  *operation = FIRST_PREMULTIPLIED + premultipliers.size();
  if (type == FLOAT64) premultipliers.push_back(*(double*)factor);
  else if (type == FLOAT32) premultipliers.push_back(*(float*)factor);
  else if (type == FLOAT16) premultipliers.push_back(float(*(__half*)factor));
  else premultipliers.push_back(float(*(__nv_bfloat16*)factor));
  return SUCCESS;
}

int ncclAllGather(void* in, void* out, size_t count, int type, Communicator* comm) {
  return exchange(comm, in, 0, out, count * BYTES_OF[type]);
}

int ncclAlltoAll(void* in, void* out, size_t count, int type, Communicator* comm) {
  return exchange(comm, in, count * BYTES_OF[type], out, count * BYTES_OF[type]);
}

int ncclAllReduce(void* in, void* out, size_t count, int type, int operation, Communicator* comm) {
  return reduce(comm, in, false, out, count, type, operation);
}

int ncclReduceScatter(void* in, void* out, size_t count, int type, int operation, Communicator* comm) {
  return reduce(comm, in, true, out, count, type, operation);
}

// In these two only the root has an `out`.

int ncclReduce(void* in, void* out, size_t count, int type, int operation, int root, Communicator* comm) {
  std::vector<char> unused(count * BYTES_OF[type]);
  return ncclAllReduce(in, comm->rank == root ? out : unused.data(), count, type, operation, comm);
}

int ncclGather(void* in, void* out, size_t count, int type, int root, Communicator* comm) {
  std::vector<char> unused(count * BYTES_OF[type] * comm->size);
  return ncclAllGather(in, comm->rank == root ? out : unused.data(), count, type, comm);
}

int ncclBroadcast(void* in, void* out, size_t count, int type, int root, Communicator* comm) {
  size_t size = count * BYTES_OF[type];
  if (comm->rank != root) return fetch(comm, root, out, size);
  for (int to = 0; to < comm->size; to++)
    if (to != root)
      if (int error = post(comm, to, in, size)) return error;
  if (in != out) memmove(out, in, size);
  return SUCCESS;
}

int ncclBcast(void* data, size_t count, int type, int root, Communicator* comm) {
  return ncclBroadcast(data, data, count, type, root, comm);
}
}
