// One launch: `launch NAME BLOCKS SIGNATURE`. Standard input has 8 bytes for each argument; for a
// pointer they are a size, and the contents follow. Standard output gets the buffers afterwards.
#include <cstdint>
#include <vector>

#include "grid.h"

static void read_exactly(void* to, size_t size) {
  grid::require(std::fread(to, 1, size, stdin) == size, "the input is cut short");
}

int main(int, char** argv) {
  const grid::Entry* entry = find_entry(argv[1]);
  grid::require(entry && entry->signature == argv[3], "no kernel has this name and signature");

  size_t count = entry->signature.size();
  std::vector<uint64_t> words(count);
  std::vector<void*> arguments(count);
  std::vector<std::vector<char>> buffers;  // exactly sized, with a red zone on both sides
  for (size_t i = 0; i < count; ++i) {
    read_exactly(arguments[i] = &words[i], 8);
    if (entry->signature[i] != 'p') continue;
    char* data = buffers.emplace_back(words[i]).data();
    read_exactly(data, words[i]);
    words[i] = reinterpret_cast<uint64_t>(data);
  }

  entry->launch(std::atoi(argv[2]), arguments.data());
  grid::require(!grid::failed_assertion, grid::failed_assertion);
  for (auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
}
