/* The program whose baseline and suppressions lie beside it. It leaks as many pages as its argument says. */
#include <stdlib.h>
#include <sys/mman.h>

static void load(int pages) { mlock(aligned_alloc(4096, 4096 * pages), 4096 * pages); }

int main(int argc, char **argv) {
    load(atoi(argv[1]));
    return 0;
}
