/* Headers and packets on CUDA: runtime/cuda/signals.py and packets.py, as collectives/cuda/ uses them.
 *
 * A process is one block of a rank's kernels. It must accept only packets of its own call, and never wait for good,
 * as it would for a packet or a header that has been overwritten or wiped.
 */

#ifdef CASE_THREE_RANKS
#define RANKS 3
#define BLOCKS 1
#define CALLS 4
#else
#define RANKS 2
#define BLOCKS 2
#define CALLS 11
#endif
#define READERS (RANKS * BLOCKS)

#define SHORT 1     /* allpair_packet, one word and one block */
#define LONG 2      /* allpair_packet, a word for each block */
#define TWO_SHOTS 3 /* packet, one block */
#define AGREES 4    /* any kernel without packets, on all blocks */
#define POSTS 5     /* ep/cuda/context.py's post_kernel, which waits for nobody */

/* The first option adds nothing new. It starts the search where a tag returns, so that broken variants fail soon. */
inline choose() {
    if
    :: number == 2 || number == 10 -> kind = LONG
    :: select(kind : SHORT .. POSTS)
    fi
}

#include "script.h"
#include "tags.h"

#ifdef BROKEN_ONE_HALF
#define HALF(n) 0
#else
#define HALF(n) ((n) & 1)
#endif

#define WORDS (2 * RANKS)
byte headers[RANKS * 2 * RANKS], inboxes[RANKS * 2 * WORDS];
#define HEADER(owner, n, source) headers[((owner) * 2 + ((n) & 1)) * RANKS + (source)]
#define INBOX(owner, n, word) inboxes[((owner) * 2 + HALF(n)) * WORDS + (word)]

byte numbers[RANKS * BLOCKS]; /* layout.NUMBERS: the last call that each block has left */

#define HAS_POSTED(peer) HEADER(rank, number, peer) == number
#define HAS_POSTED_LAST(peer) HEADER(rank, number - 1, peer) == number - 1

inline post_header() { EACH(HEADER(peer, number, rank) = number) }

inline wipe_idle_packets() {
    if
    :: WIPES(number) -> d_step { for (word : 0 .. WORDS - 1) { INBOX(rank, number + 1, word) = 0 } word = 0 }
    :: else
    fi
}

inline enter() {
    if
#if defined(BROKEN_ALL_BLOCKS_AGREE_LATE)
    :: unagreed -> AWAIT_ALL(HAS_POSTED_LAST)
#elif defined(BROKEN_OTHER_BLOCKS_GO_AHEAD)
    :: unagreed && block == 0 -> AWAIT_ALL(HAS_POSTED_LAST)
#else
    :: unagreed && block == 0 -> AWAIT_ALL(HAS_POSTED_LAST)
    :: unagreed && block > 0 -> HAS_POSTED(rank)
#endif
    :: else
    fi;
    if
#ifdef BROKEN_HEADER_BEFORE_WIPE
    :: block == 0 -> post_header(); wipe_idle_packets()
#else
    :: block == 0 -> wipe_idle_packets(); post_header()
#endif
    :: else
    fi
}

/* packets.put to every rank, then packets.collect. Rank r's word is at first + r * spacing. */
inline shoot(first, spacing) {
    EACH(INBOX((rank + 1 + peer) % RANKS, number, first + rank * spacing) = PACKET(number));
    EACH(ACCEPT(INBOX(rank, number, first + peer * spacing), number));
    AWAIT_ALL(HAS_POSTED)
}

active [RANKS * BLOCKS] proctype Block() {
    byte rank = _pid / BLOCKS, block = _pid % BLOCKS, number, kind, peer, word;
    bool unagreed;
    do
    :: atomic {
           /* A kernel starts when all blocks of the one before it have ended. */
           number < CALLS && numbers[rank * BLOCKS] >= number && numbers[rank * BLOCKS + BLOCKS - 1] >= number ->
           next_call(number)
       }
       if
       :: block > 0 && kind != LONG && kind != AGREES /* this grid lacks the block */
       :: else ->
           enter();
           if
           :: kind == SHORT -> shoot(0, 1)
           :: kind == LONG -> shoot(block, 2)
           :: kind == TWO_SHOTS -> shoot(0, 1); shoot(RANKS, 1)
           :: kind == AGREES -> AWAIT_ALL(HAS_POSTED)
           :: kind == POSTS
           fi
       fi;
       d_step { numbers[_pid] = number; unagreed = (kind == POSTS); kind = 0 } /* leave, or leave_unagreed */
    :: number == CALLS -> break
    od
}
