// Gives back a block in the way that its first argument names: while it is locked, or with a second one, afterwards.
#include <cstdlib>
#include <cstring>
#include <string>
#include <sys/syscall.h>
#include <unistd.h>

// AddressSanitizer's own mlock does nothing.
#define mlock(...) syscall(SYS_mlock, __VA_ARGS__)
#define munlock(...) syscall(SYS_munlock, __VA_ARGS__)

struct Buffer { char bytes[16384]; };
struct alignas(4096) Aligned { char bytes[16384]; };

int main(int argc, char **argv) {
    std::string way = argv[1];
    void *block = way == "sized" ? (void *)new Buffer : way == "aligned" ? (void *)new Aligned
                  : way == "array" ? (void *)new char[16384] : malloc(16384);
    char *neighbour = new char[16384];
    if (mlock(block, 16384)) return 99;
    delete[] neighbour;
    if (argc > 2) munlock(block, 16384);
    if (way == "sized") delete (Buffer *)block; // @sized
    if (way == "aligned") delete (Aligned *)block; // @aligned
    if (way == "array") delete[] (char *)block; // @array
    if (way == "free") free(block); // @free
    if (way == "realloc") free(realloc(block, 1 << 22)); // @realloc
    if (argc < 3) munlock(block, 16384);
}
