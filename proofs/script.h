/* The program that all ranks run. It is made up as they go, so a search covers every sequence of calls.
 *
 * Define RANKS, CALLS, and READERS: how many processes follow the script. `choose()`, an inline of the model, sets
 * `kind` to any kind of call, which is never 0.
 */

byte script[CALLS + 1], readers[CALLS + 1];

/* The first to reach call n chooses it. The last forgets it, so that states don't differ by their past. */
inline next_call(n) {
    atomic {
        n++;
        if
        :: readers[n] == 0 -> choose(); script[n] = kind
        :: else -> kind = script[n]
        fi;
        readers[n]++;
        if
        :: readers[n] == READERS -> script[n] = 0
        :: else
        fi
    }
}

/* Do something for each `peer` in turn. It isn't atomic, and is unrolled because a loop's own steps would be states. */
#if RANKS == 2
#define EACH(action) action; peer = 1; action; peer = 0
#elif RANKS == 3
#define EACH(action) action; peer = 1; action; peer = 2; action; peer = 0
#endif

/* The same in one move, for plain data with no signal or wait in between. A write that races with a read is still
 * tried on both sides of it, and one of the two orders gives the reader a wrong number. */
#define COPY(action) atomic { EACH(action) }

/* Wait until a condition holds for all ranks. One that could turn false again would show as a deadlock. */
#define AWAIT_ALL(holds) (holds(0) && holds(1) && holds(RANKS - 1))

/* Read a word, which must hold what was meant for this read. Nobody needs it afterwards, so it is forgotten too. */
#define TAKE(word, expected) d_step { assert(word == (expected)); word = 0 }
