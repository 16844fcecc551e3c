/* The same leaks as same_leaks.py, function for function. */
#include <stdlib.h>

void *reachable[2];
char *interior;

static void *leaf(size_t nbytes) { return malloc(nbytes); }
static void *inner(size_t nbytes) { return leaf(nbytes); }
static void *other_inner(size_t nbytes) { return leaf(nbytes); }
static void *middle(size_t nbytes) { return inner(nbytes); }
static void *child(size_t nbytes) { return malloc(nbytes); }

static void lose(void) {
    for (int i = 0; i < 3; i++)
        middle(1000);
    middle(200);
    other_inner(30);
}

static void lose_a_parent(void) {
    void **parent = malloc(64);
    *parent = child(4096);
}

static void keep(void) {
    for (int i = 0; i < 2; i++)
        reachable[i] = malloc(7);
    interior = (char *)malloc(500) + 100;
    free(malloc(9));
}

int main(void) {
    lose();
    lose_a_parent();
    keep();
    return 0;
}
