// A plug-in that deletes a locked block, which starts on a page where small blocks were deleted before.
#include <cstdlib>
#include <set>
#include <sys/mman.h>
#include <vector>

extern "C" void start() {
    static char other[64];
    enum { PAGE = 4096, LARGE = 1 << 16 };
    std::vector<char *> small(1 << 16);
    std::set<size_t> pages;
    if (mlock(other, sizeof other)) exit(99);
    for (char *&block : small) block = new char[256];
    for (char *block : small) pages.insert((size_t)block / PAGE);
    for (char *block : small) delete[] block;
    char *large;
    for (int tries = 0; !pages.count((size_t)(large = new char[LARGE]) / PAGE); tries++)
        if (tries > 1000) exit(98);
    if (mlock(large + LARGE / 2, PAGE)) exit(99);
    delete[] large; // @deleted
    munlock(large + LARGE / 2, PAGE);
    munlock(other, sizeof other);
}
