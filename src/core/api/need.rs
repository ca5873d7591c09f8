//! One entry of a step's `needs`.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
#[serde(expecting = "must be a step's name, in quotes if it reads as a number, or {step: NAME, perIndex: true}")]
pub enum Need {
    Name(String),
    Detailed { step: String, per_index: Option<bool> },
}

impl Need {
    pub fn step(&self) -> &str {
        let (Self::Name(step) | Self::Detailed { step, .. }) = self;
        step
    }

    pub fn is_per_index(&self) -> bool {
        matches!(self, Self::Detailed { per_index: Some(true), .. })
    }
}

/// It has no type, because a CRD has no other way to allow both text and a map.
impl JsonSchema for Need {
    fn schema_name() -> Cow<'static, str> {
        "Need".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "The name of an earlier step, or {step: NAME, perIndex: true}.",
            "x-kubernetes-preserve-unknown-fields": true,
            "minLength": 1,
            "maxLength": 63,
            "required": ["step"],
            "properties": {
                "step": {"description": "The name of an earlier step.", "type": "string", "maxLength": 63},
                "perIndex": {
                    "description": "Between arrays of one size: index N starts when index N of that step has \
                                    succeeded, and is skipped if it has not.",
                    "type": "boolean",
                },
            },
        })
    }
}
