// A library for LD_PRELOAD that counts the operations that change files under one folder, and at the Nth
// kills the process or fills the disk. support/interruption.h is its interface.
#undef _FORTIFY_SOURCE  // It would define open() itself.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

// The definition that ours hides.
#define NEXT(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

std::string path_of(int descriptor) {
  const std::string link =
      descriptor == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/" + std::to_string(descriptor);
  std::string path(4096, '\0');
  path.resize(std::max<ssize_t>(readlink(link.c_str(), path.data(), path.size()), 0));
  return path;
}

std::string path_of(int folder, const char* name) {
  return name[0] == '/' ? name : path_of(folder) + '/' + name;
}

// The count is the length of a file, so that all the processes of a job share it.
long count_operation(const char* counter) {
  const int descriptor = NEXT(open)(counter, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (NEXT(write)(descriptor, ".", 1) != 1) std::abort();
  const long count = lseek(descriptor, 0, SEEK_CUR);
  close(descriptor);
  return count;
}

enum class Space { kNeeded, kFreed };

// Whether the operation must fail. Once the disk is full it stays so, though files can still be removed.
bool interrupts(const std::string& path, Space space) {
  const char* folder = std::getenv("INTERRUPT_FOLDER");
  if (folder == nullptr || !(path + '/').starts_with(std::string(folder) + '/')) return false;
  if (count_operation(std::getenv("INTERRUPT_COUNTER")) < std::atol(std::getenv("INTERRUPT_AT")))
    return false;
  if (std::getenv("INTERRUPT_KILLS") != nullptr) std::raise(SIGKILL);
  errno = ENOSPC;
  return space == Space::kNeeded;
}

bool blocks_creation(int folder, const char* name) {
  return faccessat(folder, name, F_OK, 0) != 0 && interrupts(path_of(folder, name), Space::kNeeded);
}

int open_file(int folder, const char* name, int flags, va_list arguments) {
  const bool has_mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = has_mode ? va_arg(arguments, mode_t) : 0;
  return (flags & O_CREAT) != 0 && blocks_creation(folder, name) ? -1
                                                                 : NEXT(openat)(folder, name, flags, mode);
}

}  // namespace

#define OPEN(folder)                                          \
  va_list arguments;                                          \
  va_start(arguments, flags);                                 \
  const int file = open_file(folder, name, flags, arguments); \
  va_end(arguments);                                          \
  return file

#define PASS(function, path, space, ...) (interrupts(path, Space::space) ? -1 : NEXT(function)(__VA_ARGS__))

extern "C" {

int open(const char* name, int flags, ...) { OPEN(AT_FDCWD); }
int open64(const char* name, int flags, ...) { OPEN(AT_FDCWD); }
int openat(int folder, const char* name, int flags, ...) { OPEN(folder); }

FILE* fopen(const char* name, const char* mode) {
  return mode[0] != 'r' && blocks_creation(AT_FDCWD, name) ? nullptr : NEXT(fopen)(name, mode);
}
FILE* fopen64(const char* name, const char* mode) { return fopen(name, mode); }

ssize_t write(int file, const void* bytes, size_t count) {
  return PASS(write, path_of(file), kNeeded, file, bytes, count);
}
ssize_t writev(int file, const iovec* pieces, int count) {
  return PASS(writev, path_of(file), kNeeded, file, pieces, count);
}
ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return PASS(pwrite, path_of(file), kNeeded, file, bytes, count, offset);
}
// A kill loses nothing that is in the page cache, so a counted sync need not take the disk's time.
int fsync(int file) { return interrupts(path_of(file), Space::kNeeded) ? -1 : 0; }
int mkdir(const char* name, mode_t mode) noexcept {
  return blocks_creation(AT_FDCWD, name) ? -1 : NEXT(mkdir)(name, mode);
}
int rename(const char* from, const char* to) noexcept {
  return PASS(rename, path_of(AT_FDCWD, to), kNeeded, from, to);
}
int unlink(const char* name) noexcept { return PASS(unlink, path_of(AT_FDCWD, name), kFreed, name); }
int unlinkat(int folder, const char* name, int flags) noexcept {
  return PASS(unlinkat, path_of(folder, name), kFreed, folder, name, flags);
}
int rmdir(const char* name) noexcept { return PASS(rmdir, path_of(AT_FDCWD, name), kFreed, name); }
int remove(const char* name) noexcept { return PASS(remove, path_of(AT_FDCWD, name), kFreed, name); }
}
