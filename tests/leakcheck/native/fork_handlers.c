/* A library that guards its watched calls with a lock, which its fork handlers take. They are older than the watcher's. */
#include "cases.h"
#include <pthread.h>
#include <semaphore.h>
#include <sys/wait.h>

void fork_once(int is_threaded);

#ifdef LIBRARY
int MPI_Alloc_mem(size_t nbytes, void *info, void **memory), MPI_Free_mem(void *memory);
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static sem_t is_guarded, is_forking;

static void use_memory(void) {
    void *memory;
    alarm(30);
    CHECK(!MPI_Alloc_mem(SIZE, NULL, &memory) && !MPI_Free_mem(memory));
}

static void *work(void *unused) {
    CHECK(!pthread_mutex_lock(&guard) && !sem_post(&is_guarded) && !sem_wait(&is_forking));
    use_memory();
    return CHECK(!pthread_mutex_unlock(&guard)), NULL;
}

static void prepare(void) { CHECK(!sem_post(&is_forking) && !pthread_mutex_lock(&guard)); }

__attribute__((constructor)) static void set_up(void) {
    CHECK(!sem_init(&is_guarded, 0, 0) && !sem_init(&is_forking, 0, 0) && !pthread_atfork(prepare, NULL, use_memory));
}

void fork_once(int is_threaded) {
    pthread_t thread;
    int status;
    if (is_threaded) CHECK(!pthread_create(&thread, NULL, work, NULL) && !sem_wait(&is_guarded));
    if (!fork()) _exit(0);
    CHECK(wait(&status) > 0 && !status);
}
#else
int main(int argc, char **argv) { fork_once(IS("thread")); }
#endif
