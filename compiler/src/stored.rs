//! The section that turns an artifact's packed weights back into a model, and its migration from format 1.

use artifact::{Artifact, ArtifactError};
use models::graph::{Graph, Version1};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::pack::Catalog;

/// Only the compiler reads it.
pub(crate) const SECTION: &str = "model";

/// A field may be added, with a default, but never renamed or removed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stored {
    pub graph: Graph,
    pub catalog: Catalog,
    /// The encoder of its images, with that one's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eyes: Option<(String, Box<Stored>)>,
}

impl Stored {
    /// Its graph is valid.
    pub fn read(artifact: &Artifact) -> Result<Self, ArtifactError> {
        let bytes = artifact.section(SECTION)?;
        let stored = if artifact.format_version() == 1 { migrate(bytes) } else { serde_json::from_slice(bytes) };
        let stored: Self = stored.map_err(|error| artifact.damaged(error))?;
        stored.graph.validate().map_err(|error| artifact.damaged(error))?;
        let eyes = stored.eyes.as_ref().map(|(_, eyes)| &eyes.graph);
        eyes.map_or(Ok(()), Graph::validate).map_err(|error| artifact.damaged(error))?;
        let sees = |graph: &Graph| graph.task.optics().is_some();
        if sees(&stored.graph) || eyes.map(sees) != stored.graph.shows_images.then_some(true) {
            return Err(artifact.damaged("its encoder of images does not match its model"));
        }
        Ok(stored)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a graph holds only plain data")
    }
}

fn migrate(bytes: &[u8]) -> serde_json::Result<Stored> {
    #[derive(Deserialize)]
    struct Old {
        graph: Version1,
        catalog: Value,
    }
    let Old { graph, mut catalog } = serde_json::from_slice(bytes)?;
    let graph = Graph::from(graph);
    // The one table of frequencies had an item of its own.
    let sections = catalog.get_mut("sections").and_then(Value::as_array_mut).into_iter().flatten();
    let mut items = sections.filter_map(|section| section.get_mut("items")?.as_array_mut()).flatten();
    if let Some(item) = items.find(|item| *item == "frequencies") {
        *item = json!({"words": graph.rotaries[0].frequencies.iter().map(|x| x.to_bits()).collect::<Vec<_>>()});
    }
    Ok(Stored { graph, catalog: serde_json::from_value(catalog)?, eyes: None })
}
