//! The encoders of images, one to a file.

mod gemma3;
mod gemma4;
mod qwen35;

use crate::tower::Tower;

const ALL: &[Tower] = &[qwen35::TOWER, gemma3::TOWER, gemma4::TOWER];

pub fn of(architecture: &str) -> Option<&'static Tower> {
    ALL.iter().find(|tower| tower.architectures.contains(&architecture))
}
