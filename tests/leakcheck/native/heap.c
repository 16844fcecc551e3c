/* Loses a block of the heap, after doing with it what its first argument names. */
#include "cases.h"

static void lose_a_block(char **argv) {
    char *volatile memory = malloc(SIZE);
    CHECK(!mlock(memory, SIZE)); // @made
    if (IS("unlocked")) munlock(memory, SIZE);
    if (IS("freed")) free(memory); // @freed
    memory = NULL;
}

int main(int argc, char **argv) { lose_a_block(argv); }
