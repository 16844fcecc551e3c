/* Poses as CPython 3.13, which exits just while the watcher is reading a daemon thread's frames. */
#include "cases.h"
#include <pthread.h>
#include <semaphore.h>

const unsigned long Py_Version = 0x030D00F0;
const long PyCode_Type[8] = {[4] = 200}, PyFrame_Type[8] = {[4] = 136};
static const void **thread_state, **frame;
static _Atomic int is_initialized = 1;
static sem_t reading;

int Py_IsInitialized(void) { return is_initialized; }
void *PyGILState_GetThisThreadState(void) { return thread_state; }

int PyCode_Addr2Line(void) {
    sem_post(&reading);
    usleep(200000);
    return 1;
}

static void *lock_a_page(void *page) { return CHECK(!mlock(page, 1) && !munlock(page, 1)), NULL; }

int main(int argc, char **argv) {
    static const long name[8];
    static const void *code[32] = {[1] = PyCode_Type, [14] = name, [16] = name};
    thread_state = calloc(32, sizeof(void *));
    thread_state[9] = frame = (const void **)pages(SIZE);
    frame[0] = code;
    pthread_t daemon;
    CHECK(!sem_init(&reading, 0, 0) && !pthread_create(&daemon, NULL, lock_a_page, pages(SIZE)) && !sem_wait(&reading));
    is_initialized = 0;
    if (IS("free")) {
        free(thread_state);
        mprotect(frame, SIZE, PROT_NONE);
    } else {
        munmap(frame, SIZE);
    }
    return pthread_join(daemon, NULL);
}
