/* Packets' tags and wiping, which are the same on both devices. In the code WIPE_PERIOD is 2^30. */

#define WIPE_PERIOD 4
#define TAGS (2 * WIPE_PERIOD)

/* `_tag` and `packet_tag`: the number's low bits, under a bit that is always set. */
#ifdef BROKEN_TAG_MAY_BE_ZERO
#define TAG(n) ((n) % TAGS)
#else
#define TAG(n) ((n) % TAGS + TAGS)
#endif

/* A packet's data is the whole number of its call, up to 15, which shows whether an accepted one is stale. */
#define PACKET(n) (TAG(n) * 16 + (n))
#define ACCEPT(packet, n) d_step { packet / 16 == TAG(n) -> assert(packet == PACKET(n)) }

/* True for two calls in a row, one for each half. */
#if defined(BROKEN_NO_WIPE)
#define WIPES(n) false
#elif defined(BROKEN_WIPES_ONE_HALF)
#define WIPES(n) ((n) % WIPE_PERIOD == 0)
#else
#define WIPES(n) (((n) & (WIPE_PERIOD - 2)) == 0)
#endif
