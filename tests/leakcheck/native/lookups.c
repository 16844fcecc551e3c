/* As a library, it stands in front of getpid. As a program, it checks that dlsym answers as it would without us. */
#include "cases.h"
#include <dlfcn.h>
#include <errno.h>

#ifdef LIBRARY
pid_t getpid(void) { return -((pid_t(*)(void))dlsym(RTLD_NEXT, "getpid"))(); }
#else
int main(void) {
    CHECK(getpid() < 0);
    CHECK(!dlsym(RTLD_DEFAULT, "MPI_Alloc_mem") && dlerror());
    CHECK(!dlsym(dlopen(NULL, RTLD_NOW), "ibv_reg_mr") && dlerror());
    CHECK(dlsym(RTLD_DEFAULT, "mlock") && !dlerror());
    CHECK(dlsym(RTLD_DEFAULT, "munmap") == dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap"));
    char *memory = pages(SIZE);
    errno = EDOM;
    CHECK(!mlock(memory, SIZE) && !munlock(memory, SIZE) && errno == EDOM);
    CHECK(!munmap(memory, SIZE) && mlock(memory, SIZE) && errno == ENOMEM);
}
#endif
