/* Preloaded into a test's job. It acts only on paths beneath $RIG_FOLDER.
 *
 * RIG_OBJECT_STORE  no hard links, locks, renaming of folders or reserved space, and a size of zero
 * RIG_READS         a file that gets the line "PID BYTES PATH" for each read
 * RIG_STALL         a file whose presence holds back reads of half a MiB or more
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_inside(const char *real_path) {
    const char *top = getenv("RIG_FOLDER");
    size_t length = top ? strlen(top) : 0;
    return top && !strncmp(real_path, top, length) && strchr("/", real_path[length]);
}

static int holds_descriptor(int descriptor, char *path) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = 0;
    return is_inside(path);
}

static int stores_descriptor(int descriptor) {
    char path[PATH_MAX];
    return getenv("RIG_OBJECT_STORE") && holds_descriptor(descriptor, path);
}

static int stores_at(int folder, const char *name, int flags) {
    int descriptor = openat(folder, name, O_PATH | O_CLOEXEC | flags);
    int found = descriptor >= 0 && stores_descriptor(descriptor);
    if (descriptor >= 0) close(descriptor);
    return found;
}

static int refuse(int number) {
    errno = number;
    return -1;
}

int linkat(int from, const char *source, int to, const char *target, int flags) {
    if (stores_at(from, source, 0)) return refuse(EPERM);
    return REAL(linkat)(from, source, to, target, flags);
}

int link(const char *source, const char *target) {
    return linkat(AT_FDCWD, source, AT_FDCWD, target, 0);
}

int renameat(int from, const char *source, int to, const char *target) {
    if (stores_at(from, source, O_DIRECTORY | O_NOFOLLOW)) return refuse(ENOTSUP);
    return REAL(renameat)(from, source, to, target);
}

int rename(const char *source, const char *target) {
    return renameat(AT_FDCWD, source, AT_FDCWD, target);
}

int flock(int descriptor, int operation) {
    return stores_descriptor(descriptor) ? refuse(ENOSYS) : REAL(flock)(descriptor, operation);
}

int fcntl64(int descriptor, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int is_lock = command == F_GETLK || command == F_SETLK || command == F_SETLKW ||
                  command == F_OFD_GETLK || command == F_OFD_SETLK || command == F_OFD_SETLKW;
    if (is_lock && stores_descriptor(descriptor)) return refuse(ENOSYS);
    return REAL(fcntl64)(descriptor, command, argument);
}

int fallocate(int descriptor, int mode, off_t offset, off_t length) {
    if (stores_descriptor(descriptor)) return refuse(EOPNOTSUPP);
    return REAL(fallocate)(descriptor, mode, offset, length);
}

int statvfs64(const char *path, struct statvfs64 *space) {
    int result = REAL(statvfs64)(path, space);
    if (!result && stores_at(AT_FDCWD, path, 0))
        space->f_blocks = space->f_bfree = space->f_bavail = 0;
    return result;
}

static ssize_t noted(int descriptor, ssize_t size) {
    const char *reads = getenv("RIG_READS"), *stall = getenv("RIG_STALL");
    char path[PATH_MAX];
    if (size <= 0 || !reads || !holds_descriptor(descriptor, path)) return size;
    int log = open(reads, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    dprintf(log, "%d %zd %s\n", getpid(), size, path);
    close(log);
    while (stall && size >= 1 << 19 && !access(stall, F_OK)) usleep(10000);
    return size;
}

ssize_t read(int descriptor, void *buffer, size_t size) {
    static __typeof__(&read) real;
    if (!real) real = REAL(read);
    return noted(descriptor, real(descriptor, buffer, size));
}

ssize_t pread64(int descriptor, void *buffer, size_t size, off64_t offset) {
    return noted(descriptor, REAL(pread64)(descriptor, buffer, size, offset));
}
