// SPDX-License-Identifier: GPL-2.0
// Ends with status 3 unless there is an Active InfiniBand port.

#include <stdio.h>

int active_lid(void);

int main(void)
{
	int lid = active_lid();

	printf("the port has LID %d\n", lid);
	return lid ? 0 : 3;
}
