from workbench.model.loading import check_fits as check_fits
