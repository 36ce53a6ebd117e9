// Preloaded, this kills the process just before its call number KILL_AT that can change a file or a folder.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

static atomic_int calls;

// Every argument of these functions is an integer or a pointer.
#define STEP(name)                                                                           \
  long step_##name(long, long, long, long, long) __asm__(#name);                             \
  long step_##name(long a, long b, long c, long d, long e) {                                 \
    if (++calls == atoi(getenv("KILL_AT"))) raise(SIGKILL);                                  \
    return ((long (*)(long, long, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d, e); \
  }

STEP(write)
STEP(mkdir)
STEP(rmdir)
STEP(rename)
STEP(symlink)
STEP(linkat)
STEP(unlink)
STEP(unlinkat)
