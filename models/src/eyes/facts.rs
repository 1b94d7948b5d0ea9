//! Reads what each kind of file states of its encoder of images.

use std::path::Path;

use serde_json::Value as Json;

use crate::folder::read_json;
use crate::tower::{Facts, Tower};
use crate::{Metadata, ModelError, Result};

/// For a patch's side and for a token's, so that their products stay small.
const MOST_SIDE: f64 = 128.0;

fn count(key: &str, number: Option<f64>, most: f64) -> Result<Option<usize>> {
    match number {
        Some(number) if number < 0.0 || number > most || number.fract() != 0.0 => Err(ModelError::setting(key, number)),
        _ => Ok(number.map(|number| number as usize).filter(|&count| count > 0)),
    }
}

/// An `mmproj` file has its keys under `clip.vision`, and Ollama's under the model's own prefix.
pub fn of_file(metadata: &Metadata, tower: &Tower) -> Result<Facts> {
    let stated = ["clip.projector_type", "clip.vision.projector_type"].iter().find_map(|key| metadata.string(key));
    let architecture = metadata.string("general.architecture").filter(|name| *name != "clip");
    let is_other = stated.is_some_and(|kind| !tower.projectors.contains(&kind))
        || architecture.is_some_and(|name| !tower.architectures.contains(&name));
    if is_other {
        let (found, wanted) = (stated.or(architecture).unwrap_or_default(), tower.projectors[0]);
        return Err(ModelError::OtherEyes(format!("it is a {found:.40?}, and this model takes a {wanted:?}")));
    }
    if metadata.boolean("clip.use_silu") == Some(true) {
        return Err(ModelError::setting("clip.use_silu", true));
    }
    let key = |name: &str| metadata.own_key(&format!("vision.{name}"));
    let number = |name: &str| metadata.float(&key(name)).or(metadata.integer(&key(name)).map(|count| count as f64));
    let first = |names: &[&str], most| count(&key(names[0]), names.iter().find_map(|name| number(name)), most);
    let colours = |name: &str| metadata.floats(&key(name)).and_then(|all| all.try_into().ok());
    Ok(Facts {
        heads: first(&["attention.head_count"], 1e4)?,
        epsilon: number("attention.layer_norm_epsilon"),
        patch: first(&["patch_size"], MOST_SIDE)?,
        merge: first(&["spatial_merge_size", "projector.scale_factor"], MOST_SIDE)?,
        rotary_base: number("rope.freq_base"),
        least_pixels: first(&["image_min_pixels", "shortest_edge"], 1e10)?,
        most_pixels: first(&["image_max_pixels", "longest_edge"], 1e10)?,
        mean: colours("image_mean"),
        deviation: colours("image_std"),
        ..Facts::default()
    })
}

pub fn of_folder(folder: &Path) -> Result<Facts> {
    let config = read_json(folder, "config.json")?.unwrap_or_default();
    let nested = read_json(folder, "processor_config.json")?.map(|mut all| all["image_processor"].take());
    let processor =
        nested.filter(Json::is_object).or(read_json(folder, "preprocessor_config.json")?).unwrap_or_default();
    let vision = &config["vision_config"];
    for key in ["hidden_act", "hidden_activation"] {
        if !vision[key].is_null() && vision[key] != "gelu_pytorch_tanh" {
            return Err(ModelError::setting(format!("vision_config.{key}"), &vision[key]));
        }
    }
    let sections = [vision, &processor, &processor["size"], &config, &vision["rope_parameters"]];
    let number = |keys: &[&str]| sections.iter().find_map(|section| keys.iter().find_map(|key| section[key].as_f64()));
    let first = |keys: &[&str], most| count(keys[0], number(keys), most);
    let colours = |key: &str| serde_json::from_value(processor[key].clone()).ok();
    let mutual = &config["text_config"]["use_bidirectional_attention"];
    Ok(Facts {
        is_folder: true,
        heads: first(&["num_attention_heads", "num_heads"], 1e4)?,
        epsilon: number(&["layer_norm_eps", "rms_norm_eps"]),
        patch: first(&["patch_size"], MOST_SIDE)?,
        merge: first(&["spatial_merge_size", "pooling_kernel_size"], MOST_SIDE)?,
        rotary_base: number(&["rope_theta"]),
        tokens: first(&["max_soft_tokens", "mm_tokens_per_image"], 1e6)?,
        least_pixels: first(&["min_pixels", "shortest_edge"], 1e10)?,
        most_pixels: first(&["max_pixels", "longest_edge"], 1e10)?,
        mean: colours("image_mean"),
        deviation: colours("image_std"),
        is_mutual: config["text_config"].get("use_bidirectional_attention").map(|_| mutual == "vision"),
    })
}
