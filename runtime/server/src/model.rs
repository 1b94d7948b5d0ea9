//! A model that a server is given.

use engine::generate::DiskCache;
use engine::{Stepper, Task};
use images::Optics;
use text::Vocabulary;

pub struct Model {
    pub about: About,
    pub parts: Box<dyn Parts>,
    /// The most replies generated at once.
    pub parallel: usize,
    pub disk_cache: Option<DiskCache>,
}

/// What is known of a model without loading it.
#[derive(Clone, Debug, Default)]
pub struct About {
    /// What requests call it.
    pub name: String,
    pub architecture: String,
    pub parameters: u64,
    pub task: Task,
    /// The length of its vectors, if it embeds.
    pub dimensions: Option<usize>,
    /// How it takes images, if it does.
    pub images: Option<Optics>,
    pub quant: String,
    /// In hexadecimal.
    pub digest: String,
    pub file_bytes: u64,
    /// In seconds since 1970.
    pub modified_at: u64,
    pub context: usize,
    /// What it takes while it is loaded, like the next.
    pub host_bytes: u64,
    pub gpu_bytes: u64,
}

/// Where a model's parts come from, when they are first needed.
pub trait Parts: Send + Sync {
    fn vocabulary(&self) -> Result<Vocabulary, String>;

    /// It is called again after each unload or fault.
    fn load(&self) -> Result<Box<dyn Stepper>, String>;

    /// Whether a load would now be refused for want of free memory on a card.
    fn lacks_gpu_memory(&self) -> bool {
        false
    }
}
