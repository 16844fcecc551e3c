"""The same leaks as same_leaks.c, function for function."""

import handmade

writer = handmade.Writer()
reachable = []


def malloc(nbytes):
    return writer.make(nbytes)


def leaf(nbytes):
    return malloc(nbytes)


def inner(nbytes):
    return leaf(nbytes)


def other_inner(nbytes):
    return leaf(nbytes)


def middle(nbytes):
    return inner(nbytes)


def child(nbytes):
    return malloc(nbytes)


def lose():
    for _ in range(3):
        middle(1000)
    middle(200)
    other_inner(30)


def lose_a_parent():
    parent = malloc(64)
    parent.holds = child(4096)


def keep():
    for _ in range(2):
        reachable.append(malloc(7))
    writer.read_address(malloc(500))
    writer.free(malloc(9))


def main():
    lose()
    lose_a_parent()
    keep()


main()
