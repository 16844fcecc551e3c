check_PROGRAMS = pins
pins_SOURCES = src/pins.c
TESTS = pins
