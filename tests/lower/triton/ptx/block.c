/* Running the blocks of a launch. It follows `run` and REGISTERS, which `translate.py` writes. */

enum { DONE = 0, BAD_ADDRESS = -1, DIVERGED = -2 };

static u64 registers[MAX_THREADS][REGISTERS];
static int resume[MAX_THREADS], reverse;

static int nth(int i, int count) { return reverse ? count - 1 - i : i; }

/* Runs a warp until it has finished or waits for the block. Gives which, or a fault. */
static int run_warp(int first) {
    for (;;) {
        int stop = 0;
        for (int i = 0; i < WARP; i++) {
            int thread = first + nth(i, WARP), own = run(registers[thread], thread, resume + thread);
            if (own == MISALIGNED) return BAD_ADDRESS;
            if (i && (own != stop || (own && resume[thread] != resume[first + nth(0, WARP)])))
                return DIVERGED;
            stop = own;
        }
        if (stop != AT_WARP_BARRIER) return stop;
        memcpy(exchanged + first, offered + first, WARP * sizeof *offered);
    }
}

static int run_block(int warps) {
    /* Junk, so that a read of what nothing has written shows. */
    memset(registers, 0xA5, warps * WARP * sizeof *registers);
    memset(shared, 0xA5, sizeof shared);
    memset(resume, 0, sizeof resume);
    for (;;) {
        int finished = 0;
        for (int i = 0; i < warps; i++) {
            int stop = run_warp(WARP * nth(i, warps));
            if (stop < 0) return stop;
            finished += stop == FINISHED;
        }
        if (finished) return finished == warps ? DONE : DIVERGED;
    }
}

int launch(int count, int warps, int in_reverse, u64 *arguments) {
    blocks = count, reverse = in_reverse, parameters = arguments;
    for (int i = 0; i < count; i++) {
        block = nth(i, count);
        int fault = run_block(warps);
        if (fault) return fault;
    }
    return DONE;
}
