//! Keeps the latest responses in memory, so that a request can go on from one or refer to its items.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

pub const NOT_STORED: &str = "is not stored: it never was, or it made way for later ones, or the server has restarted";

const MOST_RESPONSES: usize = 1024;
const MOST_BYTES: usize = 64 << 20;
/// An item of this size, such as an image, counts once however many of a chat's responses have it.
const LARGE_BYTES: usize = 16 << 10;
/// What each of them counts for it besides. That bounds the time that counting takes.
const SHARE_BYTES: usize = 1 << 10;

/// JSON is kept as text, which takes a fraction of the memory and has a known size. Requests share its items.
pub struct Stored {
    id: String,
    pub response: String,
    /// Every item that the model read, those of earlier responses included, but not `instructions`.
    input: Vec<Arc<str>>,
    /// With their ids.
    output: Vec<(String, Arc<str>)>,
    /// Without the large items.
    bytes: usize,
    large: Vec<Arc<str>>,
}

impl Stored {
    pub fn items(&self) -> impl Iterator<Item = &Arc<str>> {
        self.input.iter().chain(self.output.iter().map(|(_, item)| item))
    }
}

/// The least recently used come first, and go first.
#[derive(Default)]
pub struct Store(Mutex<VecDeque<Arc<Stored>>>);

impl Store {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Arc<Stored>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, response: &Value, input: Vec<Arc<str>>) {
        let id_of = |value: &Value| value["id"].as_str().unwrap_or_default().to_string();
        let output =
            response["output"].as_array().into_iter().flatten().map(|item| (id_of(item), item.to_string().into()));
        let mut stored = Stored {
            id: id_of(response),
            response: response.to_string(),
            input,
            output: output.collect(),
            bytes: 0,
            large: Vec::new(),
        };
        let own_bytes = |item: &Arc<str>| {
            if item.len() < LARGE_BYTES { item.len() + 2 * size_of::<Arc<str>>() } else { SHARE_BYTES }
        };
        stored.bytes = stored.response.len() + stored.items().map(own_bytes).sum::<usize>();
        stored.large = stored.items().filter(|item| item.len() >= LARGE_BYTES).cloned().collect();
        let mut kept = self.lock();
        kept.push_back(Arc::new(stored));
        let mut counted = HashSet::new();
        let mut bytes = 0;
        let fits = |stored: &&Arc<Stored>| {
            let uncounted = stored.large.iter().filter(|item| counted.insert(item.as_ptr()));
            bytes += stored.bytes + uncounted.map(|item| item.len()).sum::<usize>();
            bytes <= MOST_BYTES
        };
        let excess = kept.len() - kept.iter().rev().take(MOST_RESPONSES).take_while(fits).count();
        kept.drain(..excess);
    }

    pub fn get(&self, id: &str) -> Option<Arc<Stored>> {
        self.use_where(|stored| stored.id == id)
    }

    /// An item of some response's output.
    pub fn item(&self, id: &str) -> Option<Arc<str>> {
        let stored = self.use_where(|stored| stored.output.iter().any(|(own, _)| own == id))?;
        stored.output.iter().find(|(own, _)| own == id).map(|(_, item)| item.clone())
    }

    pub fn remove(&self, id: &str) -> bool {
        let mut kept = self.lock();
        kept.iter().position(|stored| stored.id == id).and_then(|index| kept.remove(index)).is_some()
    }

    fn use_where(&self, is_wanted: impl Fn(&Stored) -> bool) -> Option<Arc<Stored>> {
        let mut kept = self.lock();
        let index = kept.iter().rposition(|stored| is_wanted(stored))?;
        let stored = kept.remove(index)?;
        kept.push_back(stored.clone());
        Some(stored)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_least_recently_used_go_when_there_are_too_many_or_too_much() {
        let store = Store::default();
        let add =
            |id: usize, bytes: usize| store.insert(&json!({"id": id.to_string()}), vec![" ".repeat(bytes).into()]);
        let kept = |ids: [&str; 3]| ids.map(|id| store.get(id).is_some());
        (0..MOST_RESPONSES).for_each(|id| add(id, 1));
        store.get("0");
        add(5000, MOST_BYTES / 2);
        assert_eq!(kept(["0", "1", "2"]), [true, false, true]);
        add(5001, MOST_BYTES / 2);
        assert_eq!(kept(["0", "5000", "5001"]), [true, false, true]);
    }

    #[test]
    fn an_image_counts_once_for_all_the_turns_that_have_it() {
        let store = Store::default();
        let image: Arc<str> = " ".repeat(MOST_BYTES / 2).into();
        (0..9).for_each(|id| store.insert(&json!({"id": id.to_string()}), vec![image.clone()]));
        assert!(store.get("0").is_some());
    }
}
