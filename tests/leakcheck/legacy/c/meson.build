project('legacy', 'c')
test('pins', executable('pins', 'src/pins.c'))
