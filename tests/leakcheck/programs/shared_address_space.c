/* Locks memory while a child that shares its address space lives for a second, and then unlocks it. */
#include <sys/mman.h>
#include <unistd.h>

static char buffer[4 << 20];

int main(void) {
    if (mlock(buffer, sizeof buffer)) return 1;
    if (vfork() == 0) {
        sleep(1);
        _exit(0);
    }
    return munlock(buffer, sizeof buffer);
}
