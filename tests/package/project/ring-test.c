// SPDX-License-Identifier: GPL-2.0
// Each MPI rank sends numbers to the next, and checks those that it receives.

#include <mpi.h>
#include <stdio.h>

#define COUNT 100003

static int sent[COUNT], received[COUNT];

int main(void)
{
	int rank, size, previous;

	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	previous = (rank + size - 1) % size;
	for (int i = 0; i < COUNT; i++)
		sent[i] = rank * COUNT + i;
	MPI_Sendrecv(sent, COUNT, MPI_INT, (rank + 1) % size, 0, received, COUNT, MPI_INT, previous, 0,
		     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	for (int i = 0; i < COUNT; i++)
		if (received[i] != previous * COUNT + i)
			MPI_Abort(MPI_COMM_WORLD, 1);
	printf("rank %d of %d is right\n", rank, size);
	return MPI_Finalize();
}
