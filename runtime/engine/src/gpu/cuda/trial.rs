//! Tries a hand-off on a card, since some drivers hold work back, or hide its writes, until the host waits in them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use artifact::Flag;

use super::device::PLUMBING;
use super::driver::{Context, Module, Result, Stream};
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
