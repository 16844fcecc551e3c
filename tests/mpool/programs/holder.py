"""An object in a reference cycle whose finalizer reads and frees what it holds."""


class Holder:
    def __init__(self, runtime):
        self.cycle, self.runtime = self, runtime
        self.block, self.registration = runtime.alloc(64), runtime.pool().register(b"x")
        self.block.view()[0] = 5
        with runtime.alloc(64) as freed:
            self.view = freed.view()

    def __del__(self):
        print(self.block.view()[0], self.view[0], flush=True)
        self.block.free(), self.registration.release()
