// Runs kernels in a process of its own, for remote.py: under qemu, or under AddressSanitizer.
// Each tensor gets an allocation that ends where the tensor does.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "../../fused/csrc/abi.h"

namespace {

void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) _Exit(0);
}

int64_t next() {
  int64_t word;
  receive(&word, sizeof(word));
  return word;
}

char* allocate(size_t bytes) {
  void* block;
  if (posix_memalign(&block, 64, bytes)) abort();
  return static_cast<char*>(memset(block, 0xff, bytes));
}

// Three ranges, last first: an order and a split that the real pool does not give.
int32_t parallel_for(int64_t begin, int64_t end, int64_t, fused::Context::Task task, void* closure) {
  const int64_t step = (end - begin + 2) / 3;
  for (; end > begin; end -= step) task(std::max(begin, end - step), end, closure);
  return 0;
}

struct Buffer {
  char *block, *data;
  int64_t bytes, is_output;
};

}  // namespace

int main() {
  while (true) {
    std::string path(next(), '\0');
    receive(path.data(), path.size());
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;

    fused::Context context{parallel_for, next(), next(), next(), nullptr, nullptr};
    std::vector<int64_t> args(next());
    for (int64_t& word : args) word = next();
    std::vector<Buffer> buffers(next());
    for (Buffer& buffer : buffers) {
      const int64_t field = next(), misalignment = next(), bytes = next(), is_output = next();
      char* block = allocate(misalignment + bytes);
      buffer = {block, block + misalignment, bytes, is_output};
      receive(buffer.data, bytes);
      args[field] = intptr_t(buffer.data);
    }

    using Workspace = int64_t (*)(const void*);
    using Run = const char* (*)(const void*, const fused::Context*);
    if (auto measure = Workspace(dlsym(library, "fused_workspace"))) {
      context.workspace = allocate(measure(args.data()));
    }
    const char* complaint = Run(dlsym(library, "fused_run"))(args.data(), &context);
    free(context.workspace);

    printf("%s\n", complaint ? complaint : "");
    for (const Buffer& buffer : buffers) {
      if (buffer.is_output) fwrite(buffer.data, 1, buffer.bytes, stdout);
      free(buffer.block);
    }
    fflush(stdout);
  }
}
