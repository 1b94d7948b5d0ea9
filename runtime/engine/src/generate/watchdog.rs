//! Fails the requests of a worker that has stopped coming back, as when a driver's call never returns.
//!
//! A thread cannot be stopped from outside, so the health check then fails until the worker returns by itself.

use std::sync::Weak;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::shared::{Shared, Task};
use super::{Event, GenerateError};

/// Looks within the least patience.
const LOOKS: u32 = 16;

/// Returns true once the worker has dropped the sender of `alive`, or false if it is stuck when it should stop.
pub(super) fn watch(shared: &Shared, alive: &Receiver<()>, least_patience: Duration) -> bool {
    let interval = least_patience / LOOKS;
    while alive.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
        let mut state = shared.lock();
        let Some(task) = &mut state.task else { continue };
        task.waited += interval;
        let Task { waited, patience } = *task;
        if waited > patience && state.stuck.is_none() {
            let fault = format!("it has not answered for {patience:.0?}; if it stays so, restart the server");
            tracing::error!("the model failed: {fault}");
            state.stuck = Some(fault.clone());
            for outlet in state.outlets.iter().filter_map(Weak::upgrade) {
                outlet.send(Event::Ended(Err(GenerateError::Fault(fault.clone()))));
            }
            state.end_bulks(&GenerateError::Fault(fault));
            state.queue.clear();
            state.orders.clear();
        }
        if state.stuck.is_some() && state.is_closing {
            return false;
        }
    }
    true
}
