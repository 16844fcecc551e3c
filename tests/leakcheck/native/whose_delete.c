/* Prints the file in which a library's operator delete lies. */
#include "cases.h"
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    Dl_info place;
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library && dladdr(dlsym(library, "_ZdlPv"), &place));
    puts(place.dli_fname);
}
