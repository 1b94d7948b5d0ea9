//! Decides which models are loaded, and holds back the requests for the others until there is room.
//!
//! One thread loads and unloads, for the request that has waited longest. A model that has to leave takes no more requests,
//! and finishes those that it has. One that arrives takes all that wait for it, so clients that switch share its loads.

use std::collections::VecDeque;
use std::mem::discriminant;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use engine::generate::{GenerateError, Generator, Status, default_host_cache_bytes};
use system::MemoryLimit;

use crate::model::{About, Model};
use crate::options::Options;

/// How often a wait for busy models looks at them.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);
/// After a load, so that the requests can set their own limit before an earlier one of zero takes effect.
const LEAST_STAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Member {
    pub model: Arc<Model>,
    pub generator: Arc<Generator>,
}

/// Work that needs its model loaded.
pub trait Errand: Send {
    /// No model leaves while this runs, so it must be quick.
    fn run(self: Box<Self>, generator: &Generator) -> Result<(), GenerateError>;
    /// Where an error goes once the errand has had to wait.
    fn failure(&self) -> Box<dyn FnOnce(GenerateError) + Send>;
    fn is_wanted(&self) -> bool;
}

struct Seat {
    member: Member,
    /// Whether requests go straight to it, as long as it is loaded.
    is_open: bool,
    used_at: u64,
}

#[derive(Default)]
struct State {
    seats: Vec<Seat>,
    /// Each with its seat.
    waiting: VecDeque<(usize, Box<dyn Errand>)>,
    clock: u64,
    is_closing: bool,
}

/// What the models may take together.
#[derive(Clone, Copy)]
struct Room {
    most_loaded: usize,
    host_bytes: u64,
    /// For the caches of those that are not loaded.
    kept_bytes: u64,
    /// Models that embed or rank may take this much beyond, so that a chat model that fills the RAM leaves room for them.
    spare_bytes: u64,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
    room: Room,
}

/// Dropping it waits for a load that is under way.
pub struct Fleet {
    shared: Arc<Shared>,
    queue_limit: usize,
    usher: Option<JoinHandle<()>>,
}

fn is_busy(status: &Status) -> bool {
    status.running + status.waiting > 0
}

impl State {
    fn seat_of(&mut self, member: &Member) -> usize {
        let known = self.seats.iter().position(|seat| Arc::ptr_eq(&seat.member.generator, &member.generator));
        known.unwrap_or_else(|| {
            self.seats.push(Seat { member: member.clone(), is_open: true, used_at: 0 });
            self.seats.len() - 1
        })
    }

    fn run(&mut self, seat: usize, errand: Box<dyn Errand>) -> Result<(), GenerateError> {
        self.clock += 1;
        self.seats[seat].used_at = self.clock;
        errand.run(&self.seats[seat].member.generator)
    }
}

impl Fleet {
    pub fn start(options: &Options) -> std::io::Result<Self> {
        // Weights that are mapped from a file count as free, so this cannot be read again once some are loaded.
        let available = options.ram_bytes.or(MemoryLimit::read().map(|limit| limit.available_bytes));
        let kept_bytes = options.host_cache_bytes.unwrap_or(default_host_cache_bytes(available));
        let room = Room {
            most_loaded: options.most_loaded,
            host_bytes: available.map_or(u64::MAX, |bytes| bytes.saturating_sub(kept_bytes)),
            kept_bytes,
            spare_bytes: kept_bytes / 4,
        };
        let shared = Arc::new(Shared { state: Mutex::default(), wake: Condvar::new(), room });
        let own = shared.clone();
        let usher = std::thread::Builder::new().name("usher".into()).spawn(move || own.usher())?;
        Ok(Fleet { shared, queue_limit: options.queue.max(1), usher: Some(usher) })
    }

    /// Runs the errand now if its model is loaded, and otherwise once it is.
    pub fn send(&self, member: &Member, errand: Box<dyn Errand>) -> Result<(), GenerateError> {
        let mut state = self.shared.lock();
        let seat = state.seat_of(member);
        if state.seats[seat].is_open && member.generator.status().is_loaded {
            return state.run(seat, errand);
        }
        state.waiting.retain(|(_, errand)| errand.is_wanted());
        let waiting = state.waiting.iter().filter(|(wanted, _)| *wanted == seat).count();
        if waiting >= self.queue_limit {
            return Err(GenerateError::Busy(waiting));
        }
        state.waiting.push_back((seat, errand));
        self.shared.wake.notify_one();
        Ok(())
    }

    /// The requests that wait for a load.
    pub fn waiting(&self) -> usize {
        self.shared.lock().waiting.iter().filter(|(_, errand)| errand.is_wanted()).count()
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.shared.lock().is_closing = true;
        self.shared.wake.notify_one();
        drop(self.usher.take().map(JoinHandle::join));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn usher(&self) {
        while let Some((seat, member)) = self.next_wanted() {
            let Member { model, generator } = &member;
            if !generator.status().is_loaded {
                if !self.make_room(seat, model) {
                    continue;
                }
                tracing::info!("loading {:?}", model.about.name);
            }
            // It must not leave again before its requests come.
            let idle_limit = generator.unload_when_idle_for(None);
            let loaded = generator.load();
            if let Err(error) = &loaded {
                tracing::error!("cannot load {:?}: {error}", model.about.name);
            }
            let mut state = self.lock();
            generator.unload_when_idle_for(idle_limit.map(|limit| limit.max(LEAST_STAY)));
            state.seats[seat].is_open = true;
            let (own, others) = std::mem::take(&mut state.waiting).into_iter().partition(|(wanted, _)| *wanted == seat);
            state.waiting = others;
            for (_, errand) in own {
                let fail = errand.failure();
                loaded.clone().and_then(|()| state.run(seat, errand)).unwrap_or_else(fail);
            }
        }
    }

    /// The model that the oldest request waits for, or `None` when it is time to stop.
    fn next_wanted(&self) -> Option<(usize, Member)> {
        let has_no_work = |state: &mut State| {
            state.waiting.retain(|(_, errand)| errand.is_wanted());
            state.waiting.is_empty() && !state.is_closing
        };
        let state = self.wake.wait_while(self.lock(), has_no_work).unwrap_or_else(PoisonError::into_inner);
        let &(seat, _) = state.waiting.front().filter(|_| !state.is_closing)?;
        Some((seat, state.seats[seat].member.clone()))
    }

    /// The others, in the order in which they give way: the idle ones first, and then by their last use.
    fn others(&self, than: usize) -> Vec<(usize, Member, Status)> {
        let state = self.lock();
        let others = state.seats.iter().enumerate().filter(|&(index, _)| index != than);
        let mut others: Vec<_> =
            others.map(|(index, seat)| (index, seat.member.clone(), seat.member.generator.status())).collect();
        others.sort_by_key(|(index, _, status)| (is_busy(status), state.seats[*index].used_at));
        others
    }

    /// Of the loaded models, leaves those whose unloading would help this one to load, with the best first.
    fn keep_those_in_the_way(&self, loaded: &mut Vec<(usize, Member, Status)>, model: &Model) {
        let all = || loaded.iter().map(|(_, other, _)| &other.model.about).chain([&model.about]);
        let bytes = |generates| {
            all().filter(move |about| about.task.is_generating() == generates).map(|about| about.host_bytes)
        };
        // Models that embed or rank count only as far as they pass the RAM that is set aside for them.
        let excess_bytes = bytes(false).sum::<u64>().saturating_sub(self.room.spare_bytes);
        let lacks_ram = bytes(true).sum::<u64>() + excess_bytes > self.room.host_bytes;
        let is_alike = |other: &About| discriminant(&other.task) == discriminant(&model.about.task);
        let are_too_many = all().filter(|about| is_alike(about)).count() > self.room.most_loaded;
        let chats_crowd = lacks_ram && excess_bytes == 0 && model.about.task.is_generating() && bytes(true).count() > 1;
        if are_too_many || chats_crowd {
            loaded.retain(|(_, other, _)| is_alike(&other.model.about));
        } else if lacks_ram && excess_bytes > 0 {
            // Any may leave, but its own kind goes first.
            loaded.sort_by_key(|(_, other, _)| !is_alike(&other.model.about));
        } else {
            loaded.retain(|(_, other, _)| other.model.about.gpu_bytes > 0);
            if !loaded.is_empty() && !model.parts.lacks_gpu_memory() {
                loaded.clear();
            }
        }
    }

    /// A model that does not fit even alone is loaded all the same, and its own error says what it lacks.
    ///
    /// Returns false if nobody waits for it any more.
    fn make_room(&self, seat: usize, model: &Model) -> bool {
        let mut stuck = Vec::new();
        loop {
            let mut loaded = self.others(seat);
            loaded.retain(|(index, _, status)| (status.is_loaded || is_busy(status)) && !stuck.contains(index));
            self.keep_those_in_the_way(&mut loaded, model);
            let Some((index, leaving, status)) = loaded.first() else { break };
            self.lock().seats[*index].is_open = false;
            if is_busy(status) {
                // Whichever ends its replies first can leave in its place.
                while loaded.iter().all(|(_, other, _)| is_busy(&other.generator.status())) {
                    if !self.is_wanted(seat) {
                        return false;
                    }
                    std::thread::sleep(LOOK_INTERVAL);
                }
                continue;
            }
            tracing::info!("unloading {:?}, to make room", leaving.model.about.name);
            stuck.extend(leaving.generator.unload().err().map(|_| index));
        }
        let mut kept_bytes = 0;
        for (_, other, status) in self.others(seat).iter().rev().filter(|(_, _, status)| !status.is_loaded) {
            kept_bytes += status.host_cache_bytes;
            if kept_bytes > self.room.kept_bytes && status.host_cache_bytes > 0 {
                drop(other.generator.forget());
            }
        }
        true
    }

    fn is_wanted(&self, seat: usize) -> bool {
        let state = self.lock();
        !state.is_closing && state.waiting.iter().any(|(wanted, errand)| *wanted == seat && errand.is_wanted())
    }
}
