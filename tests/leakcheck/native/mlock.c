#include "cases.h"

int main(int argc, char **argv) {
    char *memory = IS("freed") || IS("reallocated") ? malloc(SIZE) : pages(SIZE), *neighbour = malloc(SIZE);
    if (IS("unknown")) munlock(memory, SIZE); // @unknown
    CHECK(!mlock(memory, SIZE)); // @made
    if (IS("unmapped")) munmap(memory, SIZE); // @unmapped
    if (IS("freed")) free(memory); // @freed
    if (IS("reallocated")) CHECK(realloc(memory, 64 * SIZE)); // @reallocated
    if (IS("killed")) abort();
    if (!IS("leak")) munlock(memory, SIZE); // @released
    if (IS("twice")) munlock(memory, SIZE); // @twice
    free(neighbour);
}
