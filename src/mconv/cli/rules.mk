# Rules for GNU make that convert every model below SRC into the same tree below OUT.
#
#   include $(shell mconv rules)
#   make -j4 convert SRC=models TO=ncnn OUT=build
#   make -j4 check SRC=models TO=ncnn OUT=build
#
# One model's options: $(OUT)/net.param: CONVERT_FLAGS += --precision fp16

SRC ?= models
TO ?= onnx
OUT ?= build
MCONV ?= mconv
CONVERT_FLAGS ?=
CHECK_FLAGS ?=
# Set to 1 to go on where the check cannot decide.
ACCEPT_UNDECIDED ?=
# Set to 1 to take PyTorch files too, which can hold code.
TRUST_SOURCE ?=
# Set to 1 to write NAME.param.bin for ncnn.
BINARY_PARAM ?=
# What must exist before mconv can run.
MCONV_NEEDS ?=

# Text. In a list of names, ? stands for a space.

mconv_space := $(subst ,, )
mconv_quote = '$(subst ','\'',$1)'
mconv_word = $(subst $(mconv_space),?,$1)
mconv_escape = $(subst ?,\ ,$1)
mconv_has = $(findstring $(mconv_space)$(call mconv_word,$1) , $2 )
mconv_equal = $(and $(findstring <$1>,<$2>),$(findstring <$2>,<$1>))
mconv_read = $(shell cat $(call mconv_quote,$1) 2>/dev/null)
mconv_write = printf '%s\n' $(call mconv_quote,$2) > $(call mconv_quote,$1)

# The models. They are found without mconv, which MCONV_NEEDS may have yet to install.

mconv_src := $(call mconv_word,$(patsubst %/,%,$(SRC)))
mconv_out := $(call mconv_word,$(patsubst %/,%,$(OUT)))
mconv_suffix := $(if $(filter ncnn,$(TO)),.param$(if $(BINARY_PARAM),.bin),$(if $(filter ir,$(TO)),.xml,$(if $(filter onnx,$(TO)),.onnx)))
mconv_found := $(shell sh $(call mconv_quote,$(dir $(lastword $(MAKEFILE_LIST)))find_models.sh) \
	$(call mconv_quote,$(SRC)) $(call mconv_quote,$(OUT)) $(if $(TRUST_SOURCE),1))
mconv_kind = $(patsubst $1/%,%,$(filter $1/%,$(mconv_found)))
mconv_shown = $(foreach name,$(call mconv_kind,$1),"$(mconv_src)/$(subst ?, ,$(name))")
mconv_stems := $(sort $(basename $(call mconv_kind,model)))
mconv_targets := $(addprefix $(mconv_out)/,$(addsuffix $(mconv_suffix),$(mconv_stems)))
mconv_other_xml := $(call mconv_kind,other)

.SECONDEXPANSION:
.PHONY: convert check mconv-settings mconv-stale
convert: $$(call mconv_escape,$$(mconv_targets)) | mconv-settings
check: $$(call mconv_escape,$$(addsuffix .checked,$$(mconv_targets))) | mconv-settings

mconv-settings:
	$(if $(mconv_suffix),,$(error TO must be onnx, ncnn or ir))
	$(if $(call mconv_kind,tree),$(error make cannot take the folder "$(subst ?, ,$(call mconv_kind,tree))"; link to it by a plain name))
	$(if $(call mconv_kind,same),$(error SRC and OUT are both $(SRC); set another OUT))
	$(if $(call mconv_kind,odd),$(error make cannot take the name of $(call mconv_shown,odd); rename it, or use mconv batch))
	$(if $(call mconv_kind,unreadable),$(error cannot read $(call mconv_shown,unreadable); check its link and permissions))
	$(if $(call mconv_kind,twin),$(error $(call mconv_shown,twin) share a name; rename one, or use mconv batch))
	$(if $(call mconv_kind,capitals),$(warning passing over $(call mconv_shown,capitals); write the suffix in lower case))
	$(if $(call mconv_kind,untrusted),$(warning passing over $(call mconv_shown,untrusted); it takes TRUST_SOURCE=1))
	$(if $(mconv_targets),,$(error there is no model in $(SRC) and outside $(OUT); set SRC))

# What is up to date. Times do not tell that, so each result has two records: mconv notes in NAME.json what it has read
# and written, and once that has succeeded, make notes the command in NAME.command.

mconv_state := $(mconv_out)/.mconv-state/make
mconv_record = $(mconv_state)/$*$(mconv_suffix)$1
mconv_ask = $(MCONV) up-to-date $(call mconv_quote,$(mconv_state)) 2>/dev/null
# mconv's version, and STATUS/NAME of each result whose files are as they were. It is asked once, and only if needed.
mconv_unchanged = $(eval mconv_unchanged := $$(if $$(wildcard $$(mconv_state)),$$(shell $$(mconv_ask))))$(mconv_unchanged)
mconv_statuses = ok $(if $(ACCEPT_UNDECIDED),undecided)
mconv_is_unchanged = $(strip $(foreach status,$(mconv_statuses),$(call mconv_has,$(status)/$*$(mconv_suffix)$1,$(mconv_unchanged))))
# Flags that the shell computes may be others each time.
mconv_is_same = $(if $(findstring $$,$3)$(findstring `,$3),,$(call mconv_equal,$(call mconv_read,$(mconv_record).command),$(mconv_command)))
mconv_command = $(strip $(MCONV) $(mconv_src)/$*$2 $3)
# These four take "" or ".checked", the suffix of the source, and the flags.
mconv_if_stale = $(if $(and $(mconv_is_unchanged),$(mconv_is_same)),,mconv-stale)
mconv_begin = mkdir -p "$$(dirname $(call mconv_quote,$(mconv_record)))" && rm -f $(call mconv_quote,$(mconv_record).command)
mconv_run = MCONV_RECORD=$(call mconv_quote,$(mconv_record).json) $(MCONV)
mconv_end = $(call mconv_write,$(mconv_record).command,$(mconv_command))

# Without any CONVERT_FLAGS, `make check` keeps those that `make convert` was called with, so as not to undo them.
mconv_is_given = $(filter command environment,$(origin CONVERT_FLAGS))
mconv_only_checks := $(if $(filter-out check %.checked,$(MAKECMDGOALS)),,$(MAKECMDGOALS))
mconv_earlier_flags = $(if $(mconv_only_checks),$(call mconv_read,$(call mconv_record,.flags)))
mconv_kept_flags = $(if $(mconv_is_given),$(CONVERT_FLAGS),$(if $(strip $(CONVERT_FLAGS)),,$(mconv_earlier_flags)))
mconv_flags = $(or $(mconv_kept_flags),$(CONVERT_FLAGS))

# Making MCONV_NEEDS may update mconv after it was asked.
mconv_installed := $(if $(MCONV_NEEDS),$(mconv_state)/installed)
$(mconv_installed): $(MCONV_NEEDS) | mconv-settings
	@mkdir -p $(call mconv_quote,$(@D))
	@test -e $(call mconv_quote,$@) && test "$$($(mconv_ask) | sed -n 1p)" = '$(firstword $(mconv_unchanged))' \
		|| touch $(call mconv_quote,$@)

# The rules, for each suffix of a source. An XML file that is no model gets a prerequisite that nothing makes.

mconv_file = $(call mconv_escape,$(call mconv_word,$1))
mconv_source = $(call mconv_file,$(mconv_src)/$*$1$(if $(call mconv_has,$*$1,$(mconv_other_xml)),/no-model))
mconv_weights = $(if $(wildcard $(call mconv_file,$(mconv_src)/$*$1)),$(call mconv_file,$(mconv_src)/$*$1))
# Flags may use $<, which make sets only for the recipe.
mconv_with_source = $(foreach <,$(call mconv_word,$(mconv_src)/$*$1),$($2))
mconv_convert_needs = $(mconv_source) $(call mconv_weights,$2) $(mconv_installed) \
	$(call mconv_if_stale,,$1,$(call mconv_with_source,$1,mconv_flags))
mconv_check_needs = $(mconv_source) $(call mconv_file,$(mconv_out)/$*$(mconv_suffix)) \
	$(call mconv_if_stale,.checked,$1,$(call mconv_with_source,$1,CHECK_FLAGS))
mconv_files = $(call mconv_quote,$(mconv_src)/$*$1) $(call mconv_quote,$(mconv_out)/$*$(mconv_suffix))$(if $(TRUST_SOURCE), --trust-source)
# A result that is not known to be right is removed, so that nothing else uses it. A file without a record is no result.
mconv_remove = test ! -e $(call mconv_quote,$(mconv_record).json) || rm -f $(call mconv_quote,$@)
mconv_or_remove = $(if $(ACCEPT_UNDECIDED),|| test $$? = 4 )|| { $(mconv_remove); exit 1; }

define mconv_rules
$$(mconv_out)/%$(mconv_suffix): $$$$(call mconv_convert_needs,$1,$2) | mconv-settings
	@$$(call mconv_begin,) && $$(call mconv_write,$$(call mconv_record,.flags),$$(mconv_kept_flags))
	$$(call mconv_run,) convert $$(call mconv_files,$1) $$(mconv_flags) $$(call mconv_or_remove,)
	@$$(call mconv_end,,$1,$$(call mconv_with_source,$1,mconv_flags))

$$(mconv_out)/%$(mconv_suffix).checked: $$$$(call mconv_check_needs,$1)
	@$$(call mconv_begin,.checked)
	$$(call mconv_run,.checked) check $$(call mconv_files,$1) $$(CHECK_FLAGS) $$(call mconv_or_remove,.checked)
	@touch $$(call mconv_quote,$$@) && $$(call mconv_end,.checked,$1,$$(call mconv_with_source,$1,CHECK_FLAGS))
endef

# Weights of any other name are in the records.
mconv_usual_weights = $(if $(filter .xml .param,$1),.bin,$(if $(filter .pdmodel .json,$1),.pdiparams,$1.data))
$(foreach each,$(call mconv_kind,suffix),$(eval $(call mconv_rules,$(each),$(call mconv_usual_weights,$(each)))))
