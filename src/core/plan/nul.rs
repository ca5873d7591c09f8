//! Refuses text that no program can be given.

use crate::api::FieldError;

pub fn check_no_nul<'a>(field: &str, texts: impl IntoIterator<Item = &'a String>) -> Result<(), FieldError> {
    if texts.into_iter().any(|text| text.contains('\0')) {
        return Err(FieldError::new(field, "contains a NUL character, which no program can be given; remove it"));
    }
    Ok(())
}
