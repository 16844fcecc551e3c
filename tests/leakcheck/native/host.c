/* Loads each plug-in in turn, and leaves their folder before it calls them. */
#include "cases.h"
#include <dlfcn.h>
#include <fcntl.h>

int main(int argc, char **argv) {
    int folder = open(".", O_RDONLY);
    for (int index = 1; index < argc; index++) {
        void *plugin = dlopen(argv[index], RTLD_NOW | RTLD_LOCAL);
        CHECK(plugin && !chdir("/"));
        ((void (*)(void))dlsym(plugin, "start"))(); // @start
        dlclose(plugin); // @unloaded
        CHECK(!fchdir(folder));
    }
}
