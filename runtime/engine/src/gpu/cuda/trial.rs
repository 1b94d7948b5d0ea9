//! Tries what only some drivers allow: hand-offs, since some hold work back or hide its writes until the host waits in
//! them, and pinning much memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use artifact::Flag;

use super::device::PLUMBING;
use super::driver::{Context, Module, Pin, Result, Stream};
use super::flags::Flags;
use crate::gpu::Card;

/// Another program may have the card for a while, so one arrival in this many is enough.
const ATTEMPTS: usize = 4;
const PATIENCE: Duration = Duration::from_millis(250);

/// How long a flag that a graph sets took to reach the host, at best. `None` if it came only once the host waited.
pub fn try_hand_off(card: &Card) -> Result<Option<Duration>> {
    on(&Context::new(card.number)?)
}

pub(super) fn on(context: &Arc<Context>) -> Result<Option<Duration>> {
    let (flags, module) = (Flags::new(context, 1)?, Module::new(context, PLUMBING)?);
    let (signal, address) = (module.function("signal")?, flags.address_on(context, Flag(0))?);
    let stream = Stream::new(context)?;
    // SAFETY: the kernel writes that one word, which the host only uses atomically.
    let graph = stream.record(|| unsafe { stream.launch(signal, [1; 3], 1, &mut [address]) })?;
    let graph = graph.ok_or("the card is full")?;
    let mut times = Vec::new();
    for _ in 0..ATTEMPTS {
        flags.clear();
        let start = Instant::now();
        // SAFETY: the flag and the kernel outlive the work, which is waited for below whatever happens.
        let launched = unsafe { stream.replay(&graph) }.and_then(|()| stream.flush());
        while launched.is_ok() && !flags.is_set(Flag(0)) && start.elapsed() < PATIENCE {
            std::hint::spin_loop();
        }
        times.extend(flags.is_set(Flag(0)).then(|| start.elapsed()));
        launched.and(stream.finish())?;
    }
    Ok(times.into_iter().min())
}

/// How much can be pinned with a piece to spare, if the system refuses before `most_bytes`.
pub(crate) fn try_pinning(card: &Card, most_bytes: u64) -> Result<Option<u64>> {
    const PIECE_BYTES: usize = 128 << 20;
    let (context, mut held) = (Context::new(card.number)?, Vec::new());
    while ((held.len() + 1) * PIECE_BYTES) as u64 <= most_bytes {
        let Ok(mut memory) = system::anonymous(PIECE_BYTES) else { break };
        // SAFETY: the memory is anonymous, and a pair drops its pin first.
        match unsafe { Pin::new(&context, memory.as_mut_ptr(), PIECE_BYTES) } {
            Ok(pin) => held.push((pin, memory)),
            Err(_) => return Ok(Some((held.len().saturating_sub(1) * PIECE_BYTES) as u64)),
        }
    }
    Ok(None)
}
