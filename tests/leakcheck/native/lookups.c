/* As a library, it stands in front of getpid. As a program, it checks that dlsym answers as it would without us. */
#include "cases.h"
#include <dlfcn.h>
#include <errno.h>

#ifdef LIBRARY
pid_t getpid(void) { return -((pid_t(*)(void))dlsym(RTLD_NEXT, "getpid"))(); }
#else
/* Like a sanitizer's, this does not work yet when its owner first calls dlsym. */
static int is_starting;
int strcmp(const char *one, const char *other) {
    CHECK(!is_starting);
    return strncmp(one, other, strlen(one) + 1);
}

int main(void) {
    is_starting = 1;
    CHECK(dlsym(RTLD_DEFAULT, "mmap"));
    is_starting = 0;
    CHECK(getpid() < 0);
    printf("%d", -getpid());
    CHECK(!dlsym(RTLD_DEFAULT, "MPI_Alloc_mem") && dlerror());
    CHECK(!dlsym(dlopen(NULL, RTLD_NOW), "ibv_reg_mr") && dlerror());
    CHECK(dlsym(RTLD_DEFAULT, "mlock") && !dlerror());
    CHECK(dlsym(RTLD_DEFAULT, "munmap") == dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap"));
    char *memory = pages(SIZE);
    errno = EDOM;
    CHECK(!mlock(memory, SIZE));
    usleep(500000); /* The command samples the lock meanwhile, and must find its ledger by the true process id. */
    CHECK(!munlock(memory, SIZE) && errno == EDOM);
    CHECK(!munmap(memory, SIZE) && mlock(memory, SIZE) && errno == ENOMEM);
}
#endif
