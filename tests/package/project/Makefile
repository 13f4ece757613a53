# SPDX-License-Identifier: GPL-2.0
# Stands for the project of a reader of Documentation/ci.rst.

CFLAGS = -Wall -Werror

port-test: port-test.c libport.so
	$(CC) $(CFLAGS) -o $@ $< -L. -lport -Wl,-rpath,'$$ORIGIN'

libport.so: port.c
	$(CC) $(CFLAGS) -shared -fPIC -o $@ $< -libverbs

ring-test: ring-test.c
	mpicc $(CFLAGS) -o $@ $<
