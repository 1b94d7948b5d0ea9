//! What one request holds of the server's memory, and whether its client is still there.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use axum::http::StatusCode;

use crate::error::{ApiError, Result};

/// A request may always hold this much of each pool, so that large ones cannot shut out the rest.
const OWN_BYTES: usize = 256 << 10;

/// The memory that all requests hold together. Replies have half, so that no new request can end one that has begun.
pub struct Memory {
    requests: Arc<Pool>,
    replies: Arc<Pool>,
}

struct Pool {
    users: &'static str,
    limit_bytes: usize,
    held_bytes: AtomicUsize,
}

impl Memory {
    pub fn new(limit_bytes: usize) -> Self {
        let pool = |users| Arc::new(Pool { users, limit_bytes: limit_bytes / 2, held_bytes: AtomicUsize::new(0) });
        Memory { requests: pool("requests"), replies: pool("replies") }
    }

    pub fn held_bytes(&self) -> usize {
        self.requests.held_bytes.load(Relaxed) + self.replies.held_bytes.load(Relaxed)
    }
}

pub struct Visit {
    /// The body, and what is made of it.
    pub request: Share,
    pub reply: Share,
    has_left: AtomicBool,
}

impl Visit {
    pub fn new(memory: &Memory) -> Self {
        let share = |pool: &Arc<Pool>| Share { pool: pool.clone(), held_bytes: AtomicUsize::new(0) };
        Visit { request: share(&memory.requests), reply: share(&memory.replies), has_left: AtomicBool::new(false) }
    }

    pub fn leave(&self) {
        self.has_left.store(true, Relaxed);
    }

    /// Ends work that nobody waits for.
    pub fn go_on(&self) -> Result<()> {
        if self.has_left.load(Relaxed) { Err(ApiError::invalid("the client has left")) } else { Ok(()) }
    }
}

/// Dropping it gives back all that it holds.
pub struct Share {
    pool: Arc<Pool>,
    held_bytes: AtomicUsize,
}

impl Share {
    /// Call this before the memory is allocated.
    pub fn hold(&self, len_bytes: usize) -> Result<()> {
        self.hold_or(len_bytes, "ask for fewer replies, tokens or log-probabilities, or stream them and keep reading")
    }

    /// The same, with the remedy for a request that needs too much by itself.
    pub fn hold_or(&self, len_bytes: usize, remedy: &str) -> Result<()> {
        let own = self.held_bytes.fetch_add(len_bytes, Relaxed) + len_bytes;
        let all = self.pool.held_bytes.fetch_add(len_bytes, Relaxed) + len_bytes;
        if all <= self.pool.limit_bytes || own <= OWN_BYTES {
            return Ok(());
        }
        self.release(len_bytes);
        let (limit, users) = (self.pool.limit_bytes >> 20, self.pool.users);
        Err(if own > self.pool.limit_bytes {
            ApiError::invalid(format!("this request needs over the server's {limit} MiB for {users}; {remedy}"))
        } else {
            let message = format!("the {users} under way hold all {limit} MiB that they may; try again shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
        })
    }

    pub fn release(&self, len_bytes: usize) {
        self.held_bytes.fetch_sub(len_bytes, Relaxed);
        self.pool.held_bytes.fetch_sub(len_bytes, Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.release(self.held_bytes.load(Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_fill_their_memory_leave_replies_theirs() {
        let memory = Memory::new(4 << 20);
        let (running, upload) = (Visit::new(&memory), Visit::new(&memory));
        assert!(running.request.hold(1 << 20).is_ok() && upload.request.hold(1 << 20).is_ok());
        assert!(upload.request.hold(1).is_err() && running.reply.hold(2 << 20).is_ok());
        drop(running);
        assert_eq!(memory.held_bytes(), 1 << 20);
    }
}
