// Lets the copies of one shared library run from the same physical pages.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace nethack {

// Maps the read-only segments of the loaded library `copy` from `original`, an open file with
// the same bytes. Returns how many it mapped.
inline int share_code(const char* copy, int original) {
  struct Job {
    const char* copy;
    int original, mapped;
  } job{copy, original, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        Job& job = *static_cast<Job*>(data);
        if (std::strcmp(library->dlpi_name, job.copy) != 0) return 0;
        const size_t page = sysconf(_SC_PAGESIZE);
        for (int i = 0; i < library->dlpi_phnum; ++i) {
          const auto segment = library->dlpi_phdr[i];
          if (segment.p_type != PT_LOAD || segment.p_flags & PF_W) continue;
          const size_t slack = segment.p_vaddr % page;
          void* start = reinterpret_cast<void*>(library->dlpi_addr + segment.p_vaddr - slack);
          const int access = PROT_READ | (segment.p_flags & PF_X ? PROT_EXEC : 0);
          job.mapped += mmap(start, segment.p_filesz + slack, access, MAP_PRIVATE | MAP_FIXED,
                             job.original, segment.p_offset - slack) == start;
        }
        return 1;
      },
      &job);
  return job.mapped;
}

}  // namespace nethack
