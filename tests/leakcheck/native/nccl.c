/* As a library, NCCL with no GPU, which has a plug-in lock a buffer for each communicator. As a program, it acquires
 * by the call that its first argument names, and then does what the second says. */
#include "cases.h"

int ncclCommInitAll(void **communicator), ncclCommDestroy(void *communicator), ncclGroupStart(void), ncclGroupEnd(void);
int ncclMemAlloc(void **memory, size_t nbytes), ncclMemFree(void *memory);
int ncclCommRegister(void *communicator, void *memory, size_t nbytes, void **handle);
int ncclCommWindowRegister(void *communicator, void *memory, size_t nbytes, void **window, int flags);
int ncclCommDeregister(void *communicator, void *handle), ncclCommWindowDeregister(void *communicator, void *window);
void send_from(void *memory);

#ifdef LIBRARY
static int depth;
static void **awaited;
int ncclCommInitAll(void **communicator) { return send_from(*communicator = pages(SIZE)), 0; }
int ncclCommDestroy(void *communicator) { return 0; }
int ncclGroupStart(void) { return depth++, 0; }
int ncclGroupEnd(void) { return !--depth && awaited ? (*awaited = malloc(1), 0) : 0; }
int ncclMemAlloc(void **memory, size_t nbytes) { return *memory = pages(nbytes), 0; }
int ncclMemFree(void *memory) { return munmap(memory, SIZE); }
int ncclCommRegister(void *communicator, void *memory, size_t nbytes, void **handle) { return *handle = malloc(1), 0; }
int ncclCommDeregister(void *communicator, void *handle) { return free(handle), 0; }
int ncclCommWindowDeregister(void *communicator, void *window) { return free(window), 0; }
int ncclCommWindowRegister(void *communicator, void *memory, size_t nbytes, void **window, int flags) {
    return awaited = window, *window = depth ? NULL : malloc(1), 0;
}
#else
#define THEN(name) (!strcmp(argv[2], name))
int main(int argc, char **argv) {
    void *communicator, *handle, *memory = pages(SIZE);
    ncclCommInitAll(&communicator);
    if (argc > 3) ncclGroupStart(), ncclGroupStart();
    if (IS("ncclMemAlloc")) ncclMemAlloc(&handle, SIZE); // @ncclMemAlloc
    if (IS("ncclCommRegister")) ncclCommRegister(communicator, memory, SIZE, &handle); // @ncclCommRegister
    if (IS("ncclCommWindowRegister")) ncclCommWindowRegister(communicator, memory, SIZE, &handle, 0); // @ncclCommWindowRegister
    if (argc > 3) ncclGroupEnd(), ncclGroupEnd();
    if (THEN("leak")) return 0;
    if (THEN("destroyed")) return ncclCommDestroy(communicator); // @destroyed
    if (IS("ncclMemAlloc")) ncclMemFree(handle);
    if (IS("ncclCommRegister")) ncclCommDeregister(communicator, handle);
    if (IS("ncclCommWindowRegister")) ncclCommWindowDeregister(communicator, handle);
    return ncclCommDestroy(communicator);
}
#endif
